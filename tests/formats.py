"""An independent reader of the record files. Like the Java engine, it scans for the end mark."""

from compression import zstd


def read_shard(directory):
    """Return each record's (id, url, body), and assert that the index and raw files agree."""
    *lines, remainder = (directory / "doc_id.bin").read_bytes().split(b"\n")
    assert remainder == b""
    raw_records = []
    for path in sorted(directory.glob("doc_raw_*")):
        raw = zstd.decompress(path.read_bytes()) if path.suffix == ".zst" else path.read_bytes()
        *complete_records, remainder = raw.split(b"\n\x0c\r\t")
        assert remainder == b""
        raw_records += complete_records
    records = []
    for line, raw_record in zip(lines, raw_records, strict=True):
        listed_id, url = line.split(b"\t")
        doc_id, size, body = raw_record.split(b"\t", 2)
        assert (doc_id, int(size)) == (listed_id, len(body))
        records.append((int(doc_id), url.decode("ascii"), body))
    return records


def read_shard_ids(directory):
    return [doc_id for doc_id, _, _ in read_shard(directory)]
