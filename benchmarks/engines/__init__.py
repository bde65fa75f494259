"""What an engine gains or pays by each way of calling the experts."""
