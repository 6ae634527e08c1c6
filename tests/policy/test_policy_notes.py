"""What `gateway check` points out without failing."""

from gateway.cli.main import main


def test_a_note_has_its_line_and_does_not_fail_a_strict_check(tmp_path, capsys):
    path = tmp_path / "policy.yaml"
    rules = "rules:\n- mode: observe\n  brevity: true\n  trial: true\n"
    path.write_text("version: 1\nbackends: {a: {url: 'http://a'}}\n" + rules)
    assert main(["check", "--strict", str(path)]) == 0
    (note,) = capsys.readouterr().err.splitlines()
    assert note.startswith(f"{path}:4: note: rules[0].mode: rule 'rule-1' only observes")
