"""Where an oracle is known to differ from qref, and the one value that it gives there."""
