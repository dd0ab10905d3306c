"""The mathematics, as pure functions of one speaker. It knows nothing of names, batches or devices."""
