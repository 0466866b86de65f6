"""HTTP protocols on `Sessions`. Each only parses requests and encodes responses."""
