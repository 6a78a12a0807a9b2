"""Videos and multi-page files, and the number of times that a frame is decoded."""

import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import dirl
import toy
from dirl.data.decoding import sample_decoder
from dirl.data.decoding.images import BadImageError
from dirl.data.role import TARGET
from scenes import collect_messages, list_labelled_boxes, list_with_report, save_file

IMAGES, LABELS = toy.make_shapes(12, seed=3, real=True)


def save_frames(name, images=IMAGES):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith((".tif", ".webp")):
        first, *rest = map(Image.fromarray, images)
        first.save(name, save_all=True, append_images=rest, lossless=True)
        return name
    codec = "mp4v" if name.endswith(".mp4") else "FFV1"
    video = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), 10, images.shape[2:0:-1])
    for image in images:
        video.write(image[..., ::-1])
    video.release()
    return name


@pytest.mark.parametrize("name", ["a.tif", "a.webp", "a.avi", "a.mkv"])
def test_every_frame_is_a_sample_and_a_table_can_label_one(data, name):
    save_file("few.csv", f"path,label,frame\n{save_frames(name)}#7,down,\n{name},ring,2")
    loaded = toy.load_valid_domains("data.source=source.npz", f"data.target={name}", "data.labelled=few.csv")
    assert np.array_equal(loaded.target.images.read(), IMAGES)
    assert np.array_equal(loaded.labelled.images.read(), IMAGES[[2, 7]])
    assert "past the last frame, which is 11" in collect_messages(save_file("few.csv", f"path,label\n{name}#12,ring"))


def test_high_bit_depth_tiff_pages_decode_and_thumbnails_are_skipped(data):
    for name, pages in {"colour": IMAGES[..., ::-1], "grey": IMAGES[..., 0]}.items():
        for bit_depth, converted in {"16": pages.astype(np.uint16) * 257, "32": pages.astype(np.float32) / 255}.items():
            cv2.imwritemulti(f"{name}{bit_depth}.tif", list(converted), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
            pixels = toy.load_valid_domains(
                "data.source=source.npz", f"data.target={name}{bit_depth}.tif"
            ).target.images.read()
            assert np.array_equal(pixels[..., 0], IMAGES[..., 0])
    thumbnail = Image.new("RGB", (4, 4))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(IMAGES[0]).save("one.tif", save_all=True, append_images=[thumbnail])
    assert [sample.frame for sample in list_with_report("one.tif", TARGET)[0]] == [None]


def test_planar_high_bit_depth_tiff_is_rejected():
    cv2.imwrite("a.tif", IMAGES[0].astype(np.float32), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    tag = struct.pack("<HHI", 284, 3, 1)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(tag + b"\1", tag + b"\2"))
    with pytest.raises(BadImageError, match="interleaved"):
        sample_decoder.decode_image("a.tif")


def test_long_video_is_subsampled_for_training_with_stable_frame_paths(run, cli):
    save_frames("clips/a.avi")
    assert [sample.frame for sample in list_with_report("clips", TARGET, max_frames=5)[0]] == [0, 3, 6, 9]
    assert "one in 3 of the 12 frames" in collect_messages("clips", TARGET, max_frames=5)
    predictor = dirl.load_run(run, overrides=["data.max_frames=5"])
    paths = [f"{Path('clips/a.avi').resolve()}#{index}" for index in range(12)]
    expected = [(path, prediction.label) for path, prediction in zip(paths, predictor.predict(IMAGES), strict=True)]
    assert [prediction[:2] for prediction in predictor.predict("clips")] == expected
    assert cli("suggest", run, "--target", "clips", "--count", 3, "--out", "queries.csv").exit_code == 0
    assert (
        {sample.path for sample in list_with_report("queries.csv", TARGET)[0]}
        == {row["path"] for row in toy.read_rows("queries.csv")}
        <= set(paths)
    )


def test_video_names_are_labels_and_live_photo_videos_are_skipped():
    for name in ("bolt", "nut"):
        save_frames(f"clips/{name}.mp4", IMAGES[:2])
    assert list_labelled_boxes("clips") == [("bolt",), ("bolt",), ("nut",), ("nut",)]
    save_file("phone/IMG_1.JPG", 0)
    Path("clips/nut.mp4").rename("phone/IMG_1.MOV")
    assert (len(list_with_report("phone", TARGET)[0]), "Live Photos" in collect_messages("phone", TARGET)) == (1, True)


def test_damaged_video_is_reported():
    content = Path(save_frames("a.avi", toy.make_shapes(40)[0])).read_bytes()
    Path("a.avi").write_bytes(content[: len(content) // 2])
    assert "of the 40 frames that it states" in collect_messages("a.avi", TARGET)
    assert "b.mp4 is damaged" in collect_messages(save_file("b.mp4", "nothing"), TARGET)


def test_frame_is_decoded_once_and_predictions_preserve_box_order(run, monkeypatch):
    predictor, decoded_paths, decode = dirl.load_run(run), [], sample_decoder.decode_image
    monkeypatch.setattr(
        sample_decoder, "decode_image", lambda path, min_side: decoded_paths.append(path) or decode(path, min_side)
    )
    files = [str(save_file(f"{index}.png", index).resolve()) for index in range(2)]
    rows = [(files[index % 2], (index % 70, index // 70, 16, 16)) for index in range(200)]
    save_file(
        "a.csv", "path,label,x,y,w,h\n" + "".join(f"{path},{'ab'[x % 2]},{x},{y},16,16\n" for path, (x, y, *_) in rows)
    )
    assert [(prediction.path, prediction.box) for prediction in predictor.predict("a.csv")] == rows
    assert len(toy.load_valid_domains("data.source=a.csv").source) == 200
    assert sorted(decoded_paths) == sorted(files * 2)
