"""What stages remember: the state that they declare, and the state that we find by watching them."""
