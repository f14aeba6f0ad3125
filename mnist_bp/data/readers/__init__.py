"""One reader for each kind of source. They say what a file holds, and rescale nothing."""
