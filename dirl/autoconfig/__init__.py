"""Resolution of every `auto` value of a recipe, from the device and the data."""
