"""Small slides in each scanner's file layout, at 1 um/px, written from public descriptions of the formats."""

import itertools
import struct

import imagecodecs
import numpy as np
import pydicom
import tifffile
from pydicom.uid import (
    ExplicitVRLittleEndian,
    JPEG2000Lossless,
    JPEGBaseline8Bit,
    VLWholeSlideMicroscopyImageStorage,
    generate_uid,
)

TILE_SIDE = 128
TILED_JPEG_TAGS = {"tile": (TILE_SIDE, TILE_SIDE), "photometric": "rgb", "compression": "jpeg", "metadata": None}
ONE_MICRON_TAGS = {"resolution": (1e4, 1e4), "resolutionunit": "centimeter"}
LEICA_OFFSET = 1024, 2048  # of the scanned area on the glass
VSI_SECOND_TAG = 0x8000000
DICOM_ENCODINGS = {  # the transfer syntax, the photometric interpretation and the encoder
    "jpeg": (JPEGBaseline8Bit, "YBR_FULL_422", lambda tile: imagecodecs.jpeg8_encode(tile, 95)),
    "jpeg2000": (JPEG2000Lossless, "YBR_RCT", lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k")),
    "raw": (ExplicitVRLittleEndian, "RGB", np.ndarray.tobytes),
}
CZI_ENCODINGS = {  # the compression code and the encoder; uncompressed colour is stored as BGR
    "none": (0, lambda tile: (tile[..., ::-1] if tile.ndim == 3 else tile).tobytes()),
    "jpegxr": (4, imagecodecs.jpegxr_encode),
}


def pad_to_tiles(pixels):
    return np.pad(pixels, [(0, -side % TILE_SIDE) for side in pixels.shape[:2]] + [(0, 0)], constant_values=255)


def split_tiles(pixels):
    """Return the tiles of `pixels` in row-major order, padded with white."""
    pixels = pad_to_tiles(pixels)
    corners = itertools.product(*(range(0, side, TILE_SIDE) for side in pixels.shape[:2]))
    return [pixels[y : y + TILE_SIDE, x : x + TILE_SIDE].copy() for y, x in corners]


def write_aperio(directory, pixels):
    tifffile.imwrite(directory / "s.svs", pixels, description="Aperio Image Library\n|MPP = 1.0", **TILED_JPEG_TAGS)
    return directory / "s.svs"


def write_leica(directory, pixels):
    return write_leica_scenes(directory, [([pixels], 1.0)])


def write_leica_scenes(directory, scenes):
    """Write each (focal planes, mpp) of `scenes`. One that is as large as the glass, 4096 x 8192 um, is the macro."""
    images, page_indices = [], itertools.count()
    for planes, mpp in scenes:
        height, width, _ = planes[0].shape
        x, y = (0, 0) if width * mpp == 4096 else LEICA_OFFSET
        dimensions = "".join(
            f'<dimension sizeX="{width}" sizeY="{height}" r="0" z="{z}" ifd="{next(page_indices)}"/>'
            for z in range(len(planes))
        )
        images.append(f"""<image>
        <creationDate>2020-01-01T00:00:00Z</creationDate><device model="Leica SCN400" version="1"/>
        <pixels>{dimensions}</pixels>
        <view sizeX="{width * mpp:.0f}000" sizeY="{height * mpp:.0f}000" offsetX="{x}000" offsetY="{y}000"/>
        <scanSettings>
          <objectiveSettings><objective>{10 / mpp:g}</objective></objectiveSettings>
          <illuminationSettings>
            <numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>
          </illuminationSettings>
        </scanSettings>
      </image>""")
    description = f"""<?xml version="1.0"?>
    <scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
      <collection sizeX="4096000" sizeY="8192000">{"".join(images)}</collection>
    </scn>"""
    with tifffile.TiffWriter(directory / "s.scn", bigtiff=True) as file:
        for planes, _ in scenes:
            for plane in planes:
                file.write(plane, description=description, **TILED_JPEG_TAGS, **ONE_MICRON_TAGS)
                description = None
    return directory / "s.scn"


def write_ventana(directory, pixels):
    rows, columns = (side // TILE_SIDE for side in pixels.shape[:2])
    joints = "".join(
        f'<TileJointInfo Direction="{direction}" Tile1="{tile}" Tile2="{tile + 1}" '
        'OverlapX="0" OverlapY="0" Confidence="99"/>'
        for direction, tile in (("RIGHT", 1), ("UP", columns))
    )
    stitching = f"""<EncodeInfo><SlideStitchInfo>
      <ImageInfo AOIScanned="1" Width="{TILE_SIDE}" Height="{TILE_SIDE}" NumRows="{rows}" NumCols="{columns}"
        Pos-X="0" Pos-Y="0">{joints}</ImageInfo>
    </SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>"""
    with tifffile.TiffWriter(directory / "s.bif", bigtiff=True) as file:
        for image, name, xml in (
            (pixels[::4, ::4], "Label Image", '<iScan Magnification="10" ScanRes="1.0"/>'),
            (pixels, "level=0 mag=10 quality=95", stitching),
        ):
            file.write(
                image, description=name, extratags=[(700, "B", len(xml), xml.encode(), False)], **TILED_JPEG_TAGS
            )
    return directory / "s.bif"


def write_mirax(directory, pixels):
    (directory / "s").mkdir()
    jpegs, name = [imagecodecs.jpeg8_encode(tile, 95) for tile in split_tiles(pixels)], "0" * 32
    (directory / "s/Slidedat.ini").write_text(f"""[GENERAL]
SLIDE_VERSION=01.03
SLIDE_ID={name}
IMAGENUMBER_X={pixels.shape[1] // TILE_SIDE}
IMAGENUMBER_Y={pixels.shape[0] // TILE_SIDE}
OBJECTIVE_MAGNIFICATION=10
CameraImageDivisionsPerSide=1
[HIERARCHICAL]
HIER_COUNT=1
NONHIER_COUNT=1
NONHIER_0_NAME=Scan data layer
NONHIER_0_COUNT=1
NONHIER_0_VAL_0=ScanDataLayer_ScanMap
INDEXFILE=Index.dat
HIER_0_NAME=Slide zoom level
HIER_0_COUNT=1
HIER_0_VAL_0_SECTION=LEVEL_0
[DATAFILE]
FILE_COUNT=1
FILE_0=Data0000.dat
[LEVEL_0]
IMAGE_CONCAT_FACTOR=0
OVERLAP_X=0
OVERLAP_Y=0
MICROMETER_PER_PIXEL_X=1
MICROMETER_PER_PIXEL_Y=1
IMAGE_FORMAT=JPEG
IMAGE_FILL_COLOR_BGR=16777215
DIGITIZER_WIDTH={TILE_SIDE}
DIGITIZER_HEIGHT={TILE_SIDE}
""")
    header, starts = f"01.02{name}".encode(), np.cumsum([0, *map(len, jpegs)])
    table, empty_page, page = (len(header) + 4 * words for words in (2, 3, 5))
    words = [table, 0, empty_page, 0, page, len(jpegs), 0]
    words += [word for index, jpeg in enumerate(jpegs) for word in (index, starts[index], len(jpeg), 0)]
    (directory / "s/Index.dat").write_bytes(header + struct.pack(f"<{len(words)}i", *words))
    (directory / "s/Data0000.dat").write_bytes(b"".join(jpegs))
    (directory / "s.mrxs").write_bytes(jpegs[0])
    return directory / "s.mrxs"


def _create_dataset(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def write_dicom_level(path, planes, mpp, encoding="jpeg", is_sparse=False, **fields):
    """Write `planes`, the focal planes of one level, as one DICOM file. `fields` replace or add attributes."""
    height, width, _ = planes[0].shape
    syntax, colour_space, encode = DICOM_ENCODINGS[encoding]
    frames = [encode(tile) for plane in planes for tile in split_tiles(plane)]
    spacing = _create_dataset(PixelSpacing=[f"{mpp / 1000:.6g}"] * 2)
    image = _create_dataset(
        SOPClassUID=VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=generate_uid(entropy_srcs=[path.name]),
        SeriesInstanceUID=generate_uid(entropy_srcs=["series"]),
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_SPARSE" if is_sparse else "TILED_FULL",
        SharedFunctionalGroupsSequence=[_create_dataset(PixelMeasuresSequence=[spacing])],
        TotalPixelMatrixRows=height,
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixFocalPlanes=len(planes),
        NumberOfFrames=len(frames),
        Rows=TILE_SIDE,
        Columns=TILE_SIDE,
        SamplesPerPixel=3,
        PhotometricInterpretation=colour_space,
        PlanarConfiguration=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
    )
    if is_sparse:  # the frames are stored in reverse, so only their stated positions give the right image
        cells = itertools.product(range(len(planes)), range(0, height, TILE_SIDE), range(0, width, TILE_SIDE))
        positions = [
            _create_dataset(
                ZOffsetInSlideCoordinateSystem=z,
                RowPositionInTotalImagePixelMatrix=y + 1,
                ColumnPositionInTotalImagePixelMatrix=x + 1,
            )
            for z, y, x in cells
        ]
        groups = [_create_dataset(PlanePositionSlideSequence=[position]) for position in positions]
        image.PerFrameFunctionalGroupsSequence, frames = groups[::-1], frames[::-1]
    image.PixelData = b"".join(frames) if encoding == "raw" else pydicom.encaps.encapsulate(frames)
    image.update(fields)
    image.file_meta = pydicom.dataset.FileMetaDataset()
    image.file_meta.TransferSyntaxUID = syntax
    image.save_as(path, enforce_file_format=True)
    return path


def write_dicom(directory, pixels):
    """Write a directory with one file for each of two levels."""
    (directory / "s").mkdir()
    for factor in (1, 2):
        write_dicom_level(directory / f"s/{factor}.dcm", [pixels[::factor, ::factor]], factor)
    return directory / "s"


def _pack_czi_segment(name, data):
    size = -(-len(data) // 32) * 32
    return struct.pack("<16sqq", name, size, len(data)) + data.ljust(size, b"\0")


def write_czi_scenes(directory, scenes, compression="jpegxr", channel_names=()):
    """Write `scenes`, each a list of focal planes, with overlapping subblocks and a level at a downsample of 2.

    With `channel_names`, the channels are stored as grey subblocks.
    """
    compression_code, encode = CZI_ENCODINGS[compression]
    body, entries, header_size, scene_x = b"", [], 544, -5000
    for scene_index, planes in enumerate(scenes):
        height, width, _ = planes[0].shape
        for (z, plane), factor in itertools.product(enumerate(planes), (1, 2)):
            level, step = plane[::factor, ::factor], TILE_SIDE - 16
            corners = itertools.product(range(0, level.shape[0] - 16, step), range(0, level.shape[1] - 16, step))
            for index, (y, x) in enumerate(corners):
                tile = level[y : y + TILE_SIDE, x : x + TILE_SIDE]
                for channel, samples in enumerate(np.moveaxis(tile, -1, 0) if channel_names else [tile]):
                    dimensions = [
                        (b"X", scene_x + x * factor, tile.shape[1] * factor, 0, tile.shape[1]),
                        (b"Y", 300 + y * factor, tile.shape[0] * factor, 0, tile.shape[0]),
                        (b"C", channel, 1, 0, 1),
                        (b"S", scene_index, 1, 0, 1),
                        (b"M", index, 1, 0, 1),
                        *[(b"Z", z, 1, 0, 1)] * (len(planes) > 1),
                    ]
                    pixel_type = (0 if channel_names else 3) + (tile.dtype == np.uint16)
                    fields = pixel_type, header_size + len(body), 0, compression_code, 2 * (factor > 1), len(dimensions)
                    entry = struct.pack("<2siqiiB5xi", b"DV", *fields)
                    entry += b"".join(struct.pack("<4siifi", *dimension) for dimension in dimensions)
                    data = encode(np.ascontiguousarray(samples))
                    subblock_header = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
                    body += _pack_czi_segment(b"ZISRAWSUBBLOCK", subblock_header + data)
                    entries.append(entry)
        scene_x += width + 1000
    channels = "".join(f'<Channel Id="Channel:{index}" Name="{name}"/>' for index, name in enumerate(channel_names))
    distances = "".join(f'<Distance Id="{axis}"><Value>1e-6</Value></Distance>' for axis in "XY")
    xml = f"""<ImageDocument><Metadata><Information><Image>
      <SizeX>{scene_x + 4000}</SizeX><SizeY>{height}</SizeY><SizeS>{len(scenes)}</SizeS>
      <Dimensions><Channels>{channels}</Channels></Dimensions>
    </Image></Information><Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>""".encode()
    metadata_position = header_size + len(body)
    body += _pack_czi_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    attachments_position = header_size + len(body)
    body += _pack_czi_segment(b"ZISRAWATTDIR", bytes(256))
    positions = header_size + len(body), metadata_position, 0, attachments_position
    header = struct.pack("<ii8x16s16siqqiq432x", 1, 0, b"1", b"1", 0, *positions)
    body += _pack_czi_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    (directory / "s.czi").write_bytes(_pack_czi_segment(b"ZISRAWFILE", header) + body)
    return directory / "s.czi"


def _apply_jpeg_loss(pixels):
    """Return what the other formats' JPEG tiles decode to, for a format that is written with no further loss."""
    return imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(pixels, 95))


def _pack_vsi_volume(*fields):
    """Pack each (type, tag, data) of `fields`. Type 0 or 1 with the extended flag holds another volume."""
    packed = struct.pack("<HHIqI4x", 24, 21321, 1, 24, len(fields))
    for index, (field_type, tag, data) in enumerate(fields):
        second_tag = bytes(4) if field_type & VSI_SECOND_TAG else b""
        next_offset = len(packed) + 16 + len(second_tag) + len(data) if index + 1 < len(fields) else 0
        packed += struct.pack("<iiiI", field_type, tag, next_offset, len(data)) + second_tag + data
    return packed


def _write_ets(path, planes):
    """Write a pyramid of two levels. A tile's coordinates are its column, row, focal plane and level."""
    chunks, data, data_position = [], b"", 512
    for (z, plane), level in itertools.product(enumerate(planes), (0, 1)):
        pixels = plane[:: 2**level, :: 2**level]
        for index, tile in enumerate(split_tiles(pixels)):
            row, column = divmod(index, -(-pixels.shape[1] // TILE_SIDE))
            jpeg = imagecodecs.jpeg8_encode(tile, 100, subsampling="444")
            chunks.append(struct.pack("<4x4iqI4x", column, row, z, level, data_position + len(data), len(jpeg)))
            data += jpeg
    header = struct.pack("<4sIIIQI4xQI20x", b"SIS", 64, 2, 4, 64, 228, data_position + len(data), len(chunks))
    header += struct.pack("<4s9I68x3B37xII", b"ETS", 0x30003, 2, 3, 4, 2, 95, *[TILE_SIDE] * 2, 1, *[255] * 3, 0, 1)
    path.parent.mkdir(parents=True)
    path.write_bytes(header.ljust(data_position, b"\0") + data + b"".join(chunks))


def write_vsi_scenes(directory, scenes):
    """Write each (name, focal planes, mpp) of `scenes`."""
    volume, properties, stacks = 0x10000000, 0x10000001, []
    for index, (name, planes, mpp) in enumerate(scenes):
        _write_ets(directory / f"_s_/stack{10_000 + index}/frame_t.ets", planes)
        boundary = struct.pack("<4i", 0, 0, *planes[0].shape[1::-1])
        external_file = _pack_vsi_volume((12, 20005, b"\1"), (259, 2053, boundary))
        stack_properties = _pack_vsi_volume(
            (8192, 2030, f"{name}\0".encode("utf-16-le")),
            (260, 2019, struct.pack("<2d", mpp, mpp)),
            (8192, 2020, "10^-6m^1\0".encode("utf-16-le")),
        )
        z_axis = _pack_vsi_volume((properties, 2008, _pack_vsi_volume((5, 2023, struct.pack("<i", 1)))))
        stack = _pack_vsi_volume(
            (volume, 2002, _pack_vsi_volume((properties, 2018, external_file))),
            (properties, 2005, stack_properties),
            (volume | VSI_SECOND_TAG, 2007, z_axis),
        )
        stacks.append((properties, 2001, stack))
    metadata = _pack_vsi_volume((properties, 2000, _pack_vsi_volume(*stacks)))
    # The file is a TIFF of a preview, with the metadata between its header and its first page.
    preview_position = 8 + len(metadata) + len(metadata) % 2
    tags = {256: 1, 257: 1, 258: 8, 259: 1, 262: 1, 273: 0, 277: 1, 278: 1, 279: 1}
    page = struct.pack("<H", len(tags)) + b"".join(
        struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items()
    )
    header = struct.pack("<2sHI", b"II", 42, preview_position)
    (directory / "s.vsi").write_bytes((header + metadata).ljust(preview_position, b"\0") + page + bytes(4))
    return directory / "s.vsi"


SCANNERS = {
    "aperio": write_aperio,
    "leica": write_leica,
    "ventana": write_ventana,
    "mirax": write_mirax,
    "dicom": write_dicom,
    "zeiss": lambda directory, pixels: write_czi_scenes(directory, [[_apply_jpeg_loss(pixels)]]),
    "olympus": lambda directory, pixels: write_vsi_scenes(directory, [("10x", [_apply_jpeg_loss(pixels)], 1.0)]),
}
