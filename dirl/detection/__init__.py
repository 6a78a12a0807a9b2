"""The detection task: a proposal network in front of the crop classifier."""
