"""One host's share of a model: its resident weights, its compiled programs, and the runners that compute a step."""
