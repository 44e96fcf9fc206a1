"""A copy of a rank's output that cannot be written."""

from campaign.node.stream_copies import StreamCopy


def test_an_error_is_told_once_and_the_copy_goes_on_afterwards(tmp_path, capfd):
    (tmp_path / "logs").touch()
    copy = StreamCopy(str(tmp_path / "logs" / "out"))
    copy.write(b"lost")
    copy.write(b"lost")
    (tmp_path / "logs").unlink()
    copy.write(b"kept")
    assert (tmp_path / "logs" / "out").read_text() == "kept"
    assert capfd.readouterr().err.count("is missing from") == 1
