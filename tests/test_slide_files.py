"""Scenes, focal planes, padded levels, channel layouts and scales, in each format that can hold them."""

from functools import cache

import h5py
import numpy as np
import pytest
import scanners
import tifffile
from PIL import Image, ImageFilter
from scanners import ONE_MICRON_TAGS, TILE_SIDE, TILED_JPEG_TAGS, pad_to_tiles, write_dicom_level
from synthetic_inputs import TILE_PX

from evoslide import EvoslideError, embed
from evoslide.data.discovery import discover_files
from evoslide.slides.formats import open_slide
from evoslide.slides.reader import DamagedRegionError, NotBrightfieldError
from evoslide.slides.scale import ScaleOverride, resolve_scale
from evoslide.slides.thumbnail import read_thumbnail
from evoslide.slides.tiling import find_tiles
from evoslide.utils import extras

GLASS = (241, 240, 242)
MARGIN = 64
TILE = {"tile": (TILE_SIDE, TILE_SIDE)}


@cache
def create_scene(seed=0, width=384, height=384):
    """Return a rectangle of random pink texture inside a margin of glass."""
    noise = np.random.default_rng(seed).integers(256, size=(height // 4, width // 4), dtype=np.uint8)
    density = np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC))[..., None] / 255
    pixels = np.full((height, width, 3), GLASS, np.uint8)
    inside = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
    pixels[inside] = ((235, 180, 215) - density * (110, 120, 60))[inside]
    return pixels


def create_planes(pixels, sharp_index, plane_count=3):
    image = Image.fromarray(pixels)
    return [np.asarray(image.filter(ImageFilter.GaussianBlur(1.5 * abs(z - sharp_index)))) for z in range(plane_count)]


def reduce_image(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def read_level(reader, level=0):
    return reader.read_region(level, 0, 0, *reader.level_sizes[level])


def assert_close(actual, expected, max_error=4):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() <= max_error


def assert_holds_scenes(reader, expected_scenes, max_error=4):
    """Assert that level 0 holds exactly `expected_scenes` on white, in that order."""
    from scipy import ndimage

    canvas = read_level(reader)
    boxes = ndimage.find_objects(ndimage.label(canvas.min(axis=-1) < 255)[0])
    assert len(boxes) == len(expected_scenes)
    for box, expected in zip(boxes, expected_scenes, strict=True):
        assert_close(canvas[box], expected, max_error)


def write_ome(path, images, **options):
    """Write each (name, pixels, mpp) of `images` as a series."""
    with tifffile.TiffWriter(path, ome=True) as file:
        for name, pixels, mpp in images:
            metadata = {"Name": name} | ({"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {})
            file.write(pixels, photometric="rgb", metadata=metadata, subifds=1, **TILE, **options)
            file.write(reduce_image(pixels, 2), photometric="rgb", subfiletype=1, **TILE, **options)
    return path


def write_pages(path, pages, **options):
    """Write each (pixels, tags) of `pages`."""
    with tifffile.TiffWriter(path) as file:
        for pixels, tags in pages:
            file.write(pixels, **{"metadata": None, **TILE} | options | tags)
    return path


def create_resolution_tags(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}


def write_czi(directory, scenes, **options):
    return scanners.write_czi_scenes(directory, scenes, **options)


def write_dicom_scenes(directory, scenes):
    for index, pixels in enumerate(scenes):
        write_dicom_level(directory / f"{index}.dcm", [pixels], 1, PyramidUID=f"1.{index}", InstanceNumber=index)
    return directory / "0.dcm"


SCENE_WRITERS = {
    "ome": lambda directory, scenes: write_ome(directory / "s.tif", [("region", pixels, 1) for pixels in scenes]),
    "pages": lambda directory, scenes: write_pages(directory / "s.tif", [(p, ONE_MICRON_TAGS) for p in scenes]),
    "strips": lambda directory, scenes: write_pages(directory / "s.tif", [(p, {"tile": None}) for p in scenes]),
    "czi": lambda directory, scenes: write_czi(directory, [[pixels] for pixels in scenes]),
    "vsi": lambda directory, scenes: scanners.write_vsi_scenes(directory, [("20x", [p], 1) for p in scenes]),
    "dicom": write_dicom_scenes,
}


@pytest.mark.parametrize("layout", SCENE_WRITERS)
@pytest.mark.parametrize("second_size", [(384, 384), (256, 320), (192, 192)])
def test_every_scene_is_read(tmp_path, layout, second_size):
    scenes = [create_scene(0), create_scene(1, *second_size)]
    if layout == "vsi" and second_size == (384, 384):
        scenes[1] = create_scene(1, 640, 384)  # slideio matches data files to images by their size
    reader = open_slide(SCENE_WRITERS[layout](tmp_path, scenes))
    assert_holds_scenes(reader, scenes)
    assert layout == "strips" or reader.mpp == pytest.approx((1, 1))
    assert not reader.warnings


def test_scenes_keep_their_own_scale_at_every_level(tmp_path):
    fine, coarse, odd = create_scene(0), create_scene(1, 256, 192), create_scene(2, 320, 256)
    reader = open_slide(write_ome(tmp_path / "s.tif", [("a", coarse, 2.0), ("b", fine, 1.0), ("c", odd, 1.25)]))
    resized = [
        np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
        for pixels, size in ((coarse, (512, 384)), (fine, (384, 384)), (odd, (400, 320)))
    ]
    assert reader.mpp == (1, 1) and "different scales" in reader.warnings[0]
    assert_holds_scenes(reader, resized, max_error=0.1)
    assert reader.find_coarse_areas(1.5) == [(0, 0, 512, 384)]
    canvas = read_level(reader)
    assert_close(reader.read_region(0, 33, 71, 200, 150), canvas[71:221, 33:233], 0.1)
    for level in range(1, len(reader.level_sizes)):
        assert_close(read_level(reader, level), reduce_image(canvas, int(reader.get_downsample(level))), 0.3)
    thumbnail = read_thumbnail(reader, 8)
    assert_close(thumbnail.pixels, reduce_image(canvas, 8)[: len(thumbnail.pixels), : thumbnail.pixels.shape[1]], 0.3)


def test_a_scene_too_coarse_for_the_tiles_is_left_out(tmp_path):
    reader = open_slide(write_ome(tmp_path / "s.tif", [("a", create_scene(0), 0.5), ("b", create_scene(1), 2.0)]))
    for mpp, is_left_out in ((1.0, False), (0.5, True)):
        tiling = find_tiles(reader, 0.5, mpp, TILE_PX, "stain")
        assert (tiling.coordinates[:, 0].max() * tiling.grid.downsample < 384) == is_left_out
        assert any("too coarse" in warning for warning in tiling.warnings) == is_left_out


def test_scenes_share_one_bag_with_distinct_coordinates(tmp_path, small_encoder):
    scenes = [create_scene(0), create_scene(1, 512, 256)]
    (tmp_path / "slides").mkdir()
    write_ome(tmp_path / "slides/both.ome.tif", [("region", pixels, 1) for pixels in scenes])
    for index, pixels in enumerate(scenes):
        write_ome(tmp_path / f"slides/{index}.ome.tif", [("region", pixels, 1)])
    embed(tmp_path / "slides", tmp_path / "bags", jobs=1, **small_encoder)
    with h5py.File(tmp_path / "bags/both.h5") as file:
        coordinates, features = file["coords"][:], file["features"][:]
    assert len(np.unique(coordinates, axis=0)) == len(coordinates)
    for index, (pixels, scene_x) in enumerate(zip(scenes, (0, 1792), strict=True)):
        with h5py.File(tmp_path / f"bags/{index}.h5") as file:
            expected = file["features"][:]
        centres = coordinates - (scene_x, 0) + TILE_PX / 2
        is_inside = ((centres > 0) & (centres < pixels.shape[1::-1])).all(axis=1)
        errors = np.abs(features[is_inside, None] - expected).max(axis=-1).min(axis=0)
        assert is_inside.sum() >= len(expected) and np.median(errors) < 0.2 * expected.std()
        coordinates, features = coordinates[~is_inside], features[~is_inside]
    assert not len(coordinates)


@pytest.mark.parametrize(
    ("name", "mpp", "has_warning"),
    [("label image", None, False), ("s.vsi - Overview", 1, False), ("macro", 20, False), ("s #2", 8, True)],
)
@pytest.mark.parametrize("is_first", [False, True])
def test_associated_images_are_never_read(tmp_path, name, mpp, has_warning, is_first):
    images = [("macro_label_study.czi #1", create_scene(0), 1), (name, create_scene(1, 640, 256), mpp)]
    reader = open_slide(write_ome(tmp_path / "s.tif", images[::-1] if is_first else images))
    assert reader.mpp == (1, 1) and (read_level(reader) == create_scene(0)).all()
    assert bool(reader.warnings) == has_warning


@pytest.mark.parametrize("tags", [{"tile": None}, {"description": "Label"}, {"subfiletype": 1}])
def test_a_label_page_is_neither_scene_nor_level(tmp_path, tags):
    pages = [(create_scene(0), {}), (create_scene(1, 320, 160), tags)]
    assert open_slide(write_pages(tmp_path / "s.tif", pages, **ONE_MICRON_TAGS)).level_sizes == [(384, 384)]


def test_a_file_with_only_an_overview_is_refused(tmp_path):
    with pytest.raises(EvoslideError, match="only associated images"):
        open_slide(scanners.write_vsi_scenes(tmp_path, [("Overview", [create_scene()], 2)]))
    assert open_slide(write_ome(tmp_path / "s.tif", [("case 7 overview", create_scene(), 1)])).mpp == (1, 1)


def test_leica_and_olympus_overviews_are_left_out(tmp_path):
    scenes, overview = [create_scene(0), create_scene(1, 640, 256)], create_scene(2, 256, 512)
    leica_path = scanners.write_leica_scenes(tmp_path, [([overview], 16), ([scenes[0]], 1), ([scenes[1]], 2)])
    enlarged = np.asarray(Image.fromarray(scenes[1]).resize((1280, 512), Image.Resampling.BICUBIC))
    assert_holds_scenes(open_slide(leica_path), [scenes[0], enlarged])
    olympus_path = scanners.write_vsi_scenes(tmp_path, [("Overview", [overview], 2), ("20x", [scenes[1]], 1)])
    assert_holds_scenes(open_slide(olympus_path), scenes[1:])


@pytest.mark.parametrize("mpps", [(1, 2, 4), (1, 1, 1), (1, None, None)])
def test_levels_written_as_series_are_read_once(tmp_path, mpps):
    pixels = create_scene(0, 512, 384)
    images = [(f"s #{level}", reduce_image(pixels, 2**level), mpp) for level, mpp in enumerate(mpps)]
    reader = open_slide(write_ome(tmp_path / "s.tif", images, compression="jpeg"))
    assert_close(read_level(reader), pixels)
    assert not reader.warnings


def write_aperio_stack(directory, planes, **options):
    tags = {"description": "Aperio Image Library\n|AppMag = 10|MPP = 1.0"}
    pages = [(reduce_image(plane, factor), tags) for factor in (1, 2) for plane in planes]
    return write_pages(directory / "s.svs", pages, **options)


def write_array(directory, array, **options):
    tifffile.imwrite(directory / "s.tif", np.asarray(array), **options)
    return directory / "s.tif"


def write_dicom_instances(directory, planes):
    for z, plane in enumerate(planes):
        write_dicom_level(directory / f"{z}.dcm", [plane], 1, InstanceNumber=z)
    return directory / "0.dcm"


STACK_WRITERS = {
    "aperio": lambda directory, planes: write_aperio_stack(directory, planes, compression="jpeg"),
    "aperio_jpeg2000": lambda directory, planes: write_aperio_stack(directory, planes, compression=33005),
    "volume": lambda directory, planes: write_array(directory, planes, volumetric=True, tile=(1, 128, 128)),
    "ome": lambda directory, planes: write_array(directory, planes, ome=True, metadata={"axes": "ZYXS"}, **TILE),
    "ome_channels": lambda directory, planes: write_array(
        directory, np.moveaxis(planes, -1, 0), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}
    ),
    "imagej": lambda directory, planes: write_array(directory, planes, imagej=True, metadata={"axes": "ZYXS"}),
    "pages": lambda directory, planes: write_pages(directory / "s.tif", [(plane, {}) for plane in planes]),
    "leica": lambda directory, planes: scanners.write_leica_scenes(directory, [(planes, 1)]),
    "dicom": lambda directory, planes: write_dicom_level(directory / "s.dcm", planes, 1),
    "dicom_sparse": lambda directory, planes: write_dicom_level(directory / "s.dcm", planes, 1, "jpeg2000", True),
    "dicom_instances": write_dicom_instances,
    "czi": lambda directory, planes: write_czi(directory, [planes], compression="none"),
    "vsi": lambda directory, planes: scanners.write_vsi_scenes(directory, [("20x", planes, 1)]),
}


@pytest.mark.parametrize("layout", STACK_WRITERS)
@pytest.mark.parametrize("sharp_index", [0, 1, 2])
def test_the_sharpest_focal_plane_is_read(tmp_path, layout, sharp_index):
    reader = open_slide(STACK_WRITERS[layout](tmp_path, create_planes(create_scene(), sharp_index)))
    assert_close(read_level(reader), create_scene(), 3)
    if layout.startswith("aperio"):
        assert_close(read_level(reader, 1), reduce_image(create_scene(), 2), 3)


def test_focus_is_judged_on_tissue_that_a_coarse_sample_misses(tmp_path):
    planes = np.full((3, 2560, 2560, 3), GLASS, np.uint8)
    planes[:, 1130:1358, 1130:1358] = create_planes(create_scene(0, 228, 228), 2)
    pages = [(plane, {"description": f"Aperio|MPP = 1|OffsetZ = {z}"}) for z, plane in enumerate(planes)]
    reader = open_slide(write_pages(tmp_path / "s.svs", pages, compression="jpeg"))
    assert_close(reader.read_region(0, 1200, 1200, 80, 80), planes[2, 1200:1280, 1200:1280])


def write_padded_dicom(directory, levels, **options):
    for factor, pixels in levels.items():
        write_dicom_level(directory / f"{factor}.dcm", [pixels], factor, **options)
    return directory / "4.dcm"


def write_padded_tiff(directory, levels):
    pages = [(p, create_resolution_tags(factor) | {"subfiletype": int(factor > 1)}) for factor, p in levels.items()]
    return write_pages(directory / "s.tif", pages)


@pytest.mark.parametrize(
    "write_levels",
    [write_padded_dicom, lambda *arguments: write_padded_dicom(*arguments, encoding="raw"), write_padded_tiff],
)
def test_stated_spacing_beats_padded_level_sizes(tmp_path, write_levels):
    pixels = create_scene(0, 640, 384)
    levels = {factor: pad_to_tiles(reduce_image(pixels, factor)) for factor in (1, 2, 4, 8)}
    reader = open_slide(write_levels(tmp_path, levels))
    assert [reader.get_downsample(level) for level in range(4)] == [1, 2, 4, 8]
    assert_close(reader.read_region(1, 33, 41, 200, 100), levels[2][41:141, 33:233])
    assert_close(read_thumbnail(reader, 4).pixels, reduce_image(pixels, 4))


@pytest.mark.parametrize("level_mpp", [1.0, 4.2, 25_400 / 72])
def test_level_sizes_beat_a_repeated_rounded_or_default_spacing(tmp_path, level_mpp):
    pages = [
        (create_scene(), ONE_MICRON_TAGS),
        (reduce_image(create_scene(), 4), create_resolution_tags(level_mpp) | {"subfiletype": 1}),
    ]
    assert open_slide(write_pages(tmp_path / "s.tif", pages)).get_downsample(1) == 4


def write_ome_channels(directory, pixels, names=None, **channel_fields):
    metadata = {"axes": "CYX", "Channel": channel_fields | ({"Name": names} if names else {})}
    return write_array(directory, np.moveaxis(pixels, -1, 0), ome=True, photometric="minisblack", metadata=metadata)


def write_qptiff(directory, planes, names=("",)):
    def describe_page(image_type, name=""):
        fields = f"<ImageType>{image_type}</ImageType><Name>{name}</Name>"
        xml = f"<PerkinElmer-QPI-ImageDescription>{fields}</PerkinElmer-QPI-ImageDescription>"
        return {"description": xml, "software": "PerkinElmer-QPI"}

    channels = list(zip(planes, names, strict=True))
    pages = [(plane, describe_page("FullResolution", name) | ONE_MICRON_TAGS) for plane, name in channels]
    pages.append((create_scene()[::8, ::8], describe_page("Thumbnail") | {"tile": None}))
    pages += [(p[::2, ::2], describe_page("ReducedResolution", name) | {"subfiletype": 1}) for p, name in channels]
    pages.append((create_scene(1), describe_page("Label") | {"tile": None}))
    return write_pages(directory / "s.qptiff", pages)


def write_palette(directory, pixels):
    colours, indices = np.unique(pixels.reshape(-1, 3) // 4 * 4, axis=0, return_inverse=True)
    colormap = np.pad(colours.T.astype(np.uint16) * 257, ((0, 0), (0, 256 - len(colours))))
    return write_array(directory, indices.reshape(pixels.shape[:2]).astype(np.uint8), colormap=colormap, **TILE)


def scale_samples(pixels, bit_depth):
    return np.rint(pixels * ((2**bit_depth - 1) / 255)).astype(np.uint16)


LAYOUT_WRITERS = {
    "ome_channels": write_ome_channels,
    "ome_bgr": lambda directory, pixels: write_ome_channels(directory, pixels[..., ::-1], ["Blue", "Green", "Red"]),
    "ome_colours": lambda directory, pixels: write_ome_channels(
        directory, pixels[..., ::-1], Color=[0x0000FFFF, 0x00FF00FF, -0x00FFFF01]
    ),
    "ome_12_bit": lambda directory, pixels: write_ome_channels(directory, scale_samples(pixels, 12)),
    "grey_pages": lambda directory, p: write_pages(directory / "s.tif", [(p[..., c], {}) for c in range(3)]),
    "grey_samples": lambda directory, p: write_array(directory, p, photometric="minisblack", planarconfig="contig"),
    "imagej": lambda directory, p: write_array(directory, np.moveaxis(p, -1, 0), imagej=True, metadata={"axes": "CYX"}),
    "planar": lambda directory, p: write_array(directory, np.moveaxis(p, -1, 0), photometric="rgb", **TILE),
    **{
        f"{depth}_bit": lambda directory, p, depth=depth: write_array(directory, scale_samples(p, depth), **TILE)
        for depth in (8, 10, 14, 16)
    },
    "float": lambda directory, pixels: write_array(directory, (pixels / 255).astype(np.float32), photometric="rgb"),
    "palette": write_palette,
    "tiled_level": lambda directory, p: write_pages(
        directory / "s.tif", [(p, {"tile": None}), (p[::2, ::2], {"subfiletype": 1})]
    ),
    **{
        f"compression_{name}": lambda directory, p, name=name: write_array(directory, p, compression=name, **TILE)
        for name in (33003, 33004, 33005, 34712, "webp", "jpegxl", "jpegxr", "zstd", "png")
    },
    "qptiff": lambda directory, pixels: write_qptiff(directory, [pixels]),
    "qptiff_channels": lambda directory, p: write_qptiff(directory, np.moveaxis(p, -1, 0), ["Red", "Green", "Blue"]),
    "czi_12_bit": lambda directory, pixels: write_czi(directory, [[scale_samples(pixels, 12)]], compression="none"),
    "czi_channels": lambda directory, pixels: write_czi(directory, [[pixels]], channel_names="RGB"),
}


@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
def test_storage_layout_does_not_change_the_pixels(tmp_path, layout):
    path = LAYOUT_WRITERS[layout](tmp_path, create_scene())
    assert discover_files(tmp_path).files == {"s": path}
    reader = open_slide(path)
    assert_close(read_level(reader), create_scene(), 2 if layout in ("palette", "compression_webp") else 0.01)
    assert len(reader.level_sizes) == (2 if layout.startswith(("qptiff", "czi", "tiled_level")) else 1)


@pytest.mark.parametrize("offset", [0, 8, 110])
@pytest.mark.parametrize("layout", ["ome_channels", "ome_12_bit", "grey_pages", "16_bit", "float", "czi_channels"])
def test_fluorescence_is_refused_in_any_layout(tmp_path, layout, offset):
    emission = np.uint8(offset) + (GLASS - create_scene().astype(int)).clip(0, 255 - offset).astype(np.uint8)
    with pytest.raises(NotBrightfieldError, match=r"s\.\w+ is a fluorescence"):
        open_slide(LAYOUT_WRITERS[layout](tmp_path, emission))


@pytest.mark.parametrize(
    ("channel_count", "fields"),
    [(3, {"names": ["DAPI", "CD8", "CK"]}), (3, {"Fluor": ["a", "b", "c"]}), (1, {}), (2, {}), (5, {})],
)
def test_stated_fluorescence_and_grey_images_are_refused(tmp_path, channel_count, fields):
    pixels = np.dstack([create_scene()] * 2)[..., :channel_count]
    with pytest.raises(NotBrightfieldError):
        open_slide(write_ome_channels(tmp_path, pixels, **fields))


def test_grey_focal_planes_and_four_channels_stored_as_rgba_are_refused(tmp_path):
    with pytest.raises(NotBrightfieldError, match="no colour"):
        planes = np.array(create_planes(create_scene(), 1))[..., 1]
        open_slide(write_array(tmp_path, planes, imagej=True, metadata={"axes": "ZYX"}))
    with pytest.raises(NotBrightfieldError, match="dark"):
        emission = scale_samples(255 - create_scene(), 16)
        open_slide(write_array(tmp_path, np.dstack([emission, emission[..., 0]]), photometric="rgb"))


@pytest.mark.parametrize("options", [{}, {"tile": (64, 64)}])
def test_an_unspecified_fourth_sample_is_not_alpha(tmp_path, options):
    pixels = create_scene()
    samples = np.dstack([pixels, np.zeros_like(pixels[..., 0])])
    path = write_array(tmp_path, samples, photometric="rgb", extrasamples=["unspecified"], **options)
    assert (read_level(open_slide(path)) == pixels).all()


def test_a_fluorescence_scene_beside_a_brightfield_one_is_left_out(tmp_path):
    emission = (255 - create_scene(1)) // 2
    reader = open_slide(write_ome(tmp_path / "s.tif", [("a", emission, 1), ("b", create_scene(), 1)]))
    assert (read_level(reader) == create_scene()).all()
    assert "fluorescence" in resolve_scale(reader, ScaleOverride()).warnings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"description": "Motic V1.0.0 384x384|AppMag = 20|MPP = 0.500000", **TILED_JPEG_TAGS},
        {"description": "Mikroscan Image Structure|MPP = 0,5", **TILED_JPEG_TAGS},
        {"description": "Scanner 2\r\n384x384|MPP=0.5", "resolution": (72, 72), "metadata": None},
        {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "micron"}},
        {"imagej": True, "resolution": (2, 2), "metadata": {"unit": r"\u00B5m"}, **TILE},
        {"imagej": True, "resolution": (2000, 2000), "metadata": {"unit": "mm"}},
        {"ome": True, "metadata": {"PhysicalSizeX": 0.0005, "PhysicalSizeXUnit": "mm"}},
        {"ome": True, **create_resolution_tags(0.5)},
        {"resolution": (2, 2), "resolutionunit": "micrometer", **TILE},
    ],
)
def test_each_dialect_states_its_scale(tmp_path, options):
    scale = resolve_scale(open_slide(write_array(tmp_path, create_scene(), **options)), ScaleOverride())
    assert scale.is_stated and scale.mpp == pytest.approx(0.5)


def test_dicom_is_found_without_a_suffix(tmp_path):
    (tmp_path / "case").mkdir()
    for name, factor in (("1.2.840.1", 1), ("DCM_2", 2)):
        write_dicom_level(tmp_path / "case" / name, [reduce_image(create_scene(), factor)], factor)
    write_dicom_level(tmp_path / "case/0", [create_scene(1)], 9, ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    (tmp_path / "case/DICOMDIR").write_bytes(bytes(128) + b"DICM")
    [(slide_id, path)] = discover_files(tmp_path).files.items()
    assert slide_id == "case" and open_slide(path).level_sizes == [(384, 384), (192, 192)]


def test_a_converted_copy_is_preferred_and_a_data_directory_is_skipped(tmp_path):
    path = scanners.write_vsi_scenes(tmp_path, [("20x", [create_scene()], 1)])
    write_pages(tmp_path / "_s_/stack10000/frame_t.tif", [(create_scene(), {})])
    assert discover_files(tmp_path).files == {"s": path}
    copy_path = write_ome(tmp_path / "s.ome.tif", [("20x", create_scene(), 1)])
    assert discover_files(tmp_path).files == {"s": copy_path}
    with pytest.raises(EvoslideError, match=r"moved\.vsi lacks its data directory, _moved_"):
        open_slide(path.rename(tmp_path / "moved.vsi"))


def write_isyntax_header(directory):
    (directory / "s.isyntax").write_bytes(b'<DataObject ObjectType="DPUfsImport">')
    return directory / "s.isyntax"


@pytest.mark.parametrize("write_file", [scanners.SCANNERS["zeiss"], scanners.SCANNERS["olympus"], None])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, write_file):
    path = write_file(tmp_path, create_scene()) if write_file else write_isyntax_header(tmp_path)
    monkeypatch.setattr(extras, "find_spec", lambda library: None)
    with pytest.raises(EvoslideError, match=rf"{path.name} needs .*\[scanners\]"):
        open_slide(path)


def test_czifile_and_openslide_agree(tmp_path, monkeypatch):
    compressed = read_level(open_slide(write_czi(tmp_path, [[create_scene()]])))
    monkeypatch.setattr(extras, "find_spec", lambda library: None)
    reader = open_slide(write_czi(tmp_path, [[create_scene()]], compression="none"))
    assert reader.backend == "openslide" and (read_level(reader) == compressed).all()


def test_isyntax_calls_match_the_library(tmp_path, monkeypatch):
    """No writer for iSyntax exists, so this replaces the decoder with an object of the same interface."""
    from unittest.mock import create_autospec

    import isyntax

    slide = create_autospec(isyntax.ISyntax, instance=True, spec_set=True)
    slide.configure_mock(level_dimensions=[(512, 512), (384, 384)], level_downsamples=[1, 2], mpp_x=0.25, mpp_y=0.25)
    pixels = np.dstack([create_scene(), np.full((384, 384), 255, np.uint8)])
    pixels[:50, :, 3] = 0
    slide.read_region.return_value = pixels
    monkeypatch.setattr(isyntax.ISyntax, "open", lambda *_: slide)
    reader = open_slide(write_isyntax_header(tmp_path))
    region = reader.read_region(1, 3, 5, 384, 384)
    slide.read_region.assert_called_with(x=3, y=5, width=384, height=384, level=1)
    assert reader.mpp == (0.25, 0.25) and reader.get_downsample(1) == 2
    assert (region[:50] == 255).all() and (region[50:] == create_scene()[50:]).all()


def test_a_damaged_tile_in_one_scene_spares_the_rest(tmp_path):
    path = write_ome(tmp_path / "s.tif", [("a", create_scene(0), 1), ("b", create_scene(1), 1)], compression="jpeg")
    with tifffile.TiffFile(path) as file, path.open("r+b") as stream:
        stream.seek(file.pages[0].dataoffsets[4])
        stream.write(bytes(200))
    reader = open_slide(path)
    with pytest.raises(DamagedRegionError):
        reader.read_region(0, 128, 128, 64, 64)
    assert_close(reader.read_region(0, 1792, 0, 384, 384), create_scene(1))


def test_a_truncated_list_of_scenes_is_reported(tmp_path):
    path = write_pages(tmp_path / "s.tif", [(create_scene(seed), {"tile": None}) for seed in (0, 1)])
    with tifffile.TiffFile(path) as file:
        path.write_bytes(path.read_bytes()[: file.pages[1].offset])
    assert "a scene may be missing" in open_slide(path).warnings[0]
