"""How each kind of checkpoint stores a quantized weight."""
