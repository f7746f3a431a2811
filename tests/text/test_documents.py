import pytest

from cl33.errors import AuditError
from cl33.text.documents import read_documents


@pytest.mark.parametrize(
    ("name", "text", "documents"),
    [
        ("a.tsv", 'id\ttext\n1\t"Ho\n2\tho\n3\thum"\n', ['"Ho', "ho", 'hum"']),
        ("a.tsv", 'id\ttext\n1\t"Ho," he said\n2\t"Hum"\n', ['"Ho," he said', '"Hum"']),
        ("a.tsv", 'id\ttext\n1\t"Ho\nhum"\n2\tho\n', ["Ho\nhum", "ho"]),
        ("a.tsv", 'id\ttext\n1\t"""Ho,"" he said"\n', ['"Ho," he said']),
        ("a.tsv", '"id"\t"text"\n"1"\t"ho"\n', ["ho"]),
        ("a.tsv", "My corpus\n\nid\ttext\n1\tho\n", ["ho"]),
        ("a.csv", "My corpus, of text;;\nid;Text\n1;ho, hum\n", ["ho, hum"]),
    ],
)
def test_a_table_gives_its_documents_as_they_were_written(tmp_path, name, text, documents):
    (tmp_path / name).write_text(text)
    assert read_documents(tmp_path / name) == documents


def test_a_lone_column_with_an_open_quotation_mark_is_ambiguous(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"Ho\nhum"\n')
    with pytest.raises(AuditError, match="line 2: its quotation mark"):
        read_documents(tmp_path / "a.tsv")
