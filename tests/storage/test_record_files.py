from pathlib import Path

import numpy as np

from dirl.storage.record_files import append_records, read_records

DTYPE = np.dtype([("digest", "<u8"), ("value", "<f4")])
RECORDS = np.array([(index, index + 0.3) for index in range(1, 7)], DTYPE)
STORED_SIZE = DTYPE.itemsize + 4


def test_records_are_selected_by_digest():
    file = Path("records")
    assert not len(read_records(file, DTYPE))
    append_records(file, RECORDS)
    assert read_records(file, DTYPE, np.array([2, 5, 9], np.uint64)).tolist() == RECORDS[[1, 4]].tolist()
    assert not len(read_records(file, DTYPE, np.array([9], np.uint64)))


def test_zeroed_and_partial_records_are_skipped():
    append_records(file := Path("records"), RECORDS[:5])
    content = np.fromfile(file, np.uint8)
    content[:STORED_SIZE] = content[2 * STORED_SIZE + 8 : 2 * STORED_SIZE + 12] = 0
    content[:-1].tofile(file)
    append_records(file, RECORDS[5:])
    assert read_records(file, DTYPE).tolist() == RECORDS[[1, 3, 5]].tolist()
