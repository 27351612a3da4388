import pytest

from qfast._cli import main


@pytest.fixture
def vectors(capsys):
    def write(*flags):
        assert main(["vectors", *flags]) == 0
        return capsys.readouterr().out

    return write


@pytest.fixture
def verify(tmp_path, capsys):
    def check(content, *flags):
        path = tmp_path / "answers"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["verify", str(path), *flags])
        out, err = capsys.readouterr()
        return status, err if status == 2 else out

    return check
