"""What happens between loading and serving: every program is checked against a probe, and rival paths are timed."""
