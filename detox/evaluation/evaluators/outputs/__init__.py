"""Whether the outputs still say something, or are empty, refused or cut short."""
