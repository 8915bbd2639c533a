"""The speech, video and images of a row: finding them, checking them and decoding them."""
