"""One reader for each kind of data set that a job takes."""
