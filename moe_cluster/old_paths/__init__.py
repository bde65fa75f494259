"""Released modules that have moved. This folder is on `moe_cluster.__path__`, so each imports under its old name."""
