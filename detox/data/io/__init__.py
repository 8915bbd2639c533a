"""Reading and writing files, streams and Hub data sets as rows."""
