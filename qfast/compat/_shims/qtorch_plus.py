"""Found by `import qtorch_plus` in a spawned worker. It replaces itself with the drop-in."""

from qfast.compat import install

install()
