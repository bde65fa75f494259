"""What the TPU compiler says of the layer, and a benchmark for someone who has a slice."""
