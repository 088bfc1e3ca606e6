"""The subprocess that ``test_parser_subprocess`` runs in place of the page parser."""

import os
import zlib

from searchengine.system.child_process import serve_offloaded_calls


def compute_checksum(data, action=""):
    if action == "exit":
        os._exit(1)
    if action == "raise":
        raise RuntimeError("requested by the test")
    return zlib.crc32(data)


if __name__ == "__main__":
    serve_offloaded_calls(compute_checksum)
