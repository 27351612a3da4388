"""Found by `import qtorch` in a spawned worker. It replaces itself with the drop-in."""

from qfast.compat import install

install()
