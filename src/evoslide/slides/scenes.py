"""Choosing what to read from a file's description: every brightfield scene once, in focus, and nothing else."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from evoslide.slides import scene_samples
from evoslide.slides.canvas_reader import CanvasReader
from evoslide.slides.description import Scene, compute_size_ratio, is_associated_name, is_reduced_size
from evoslide.slides.reader import NotBrightfieldError, SlideReader
from evoslide.slides.scale import is_plausible, require_square_pixels
from evoslide.utils import limits
from evoslide.utils.errors import EvoslideError, format_list, pluralize

MAX_IMAGES = 10_000  # scenes times focal planes
# An image is an overview if it is coarser than a 4x objective gives, and several times coarser than the finest.
MIN_OVERVIEW_MPP, MIN_OVERVIEW_RATIO = 2.6, 2.5
MAX_UNREPORTED_SCALE_RATIO = 1.2


@dataclass(eq=False)
class _FocalStack:
    """The focal planes of one area. Most have one."""

    planes: list[Scene] = field(default_factory=list)

    @property
    def scene(self) -> Scene:
        return self.planes[0]

    @property
    def mpp(self) -> float | None:
        return self.scene.mpp[0] if self.scene.mpp and is_plausible(self.scene.mpp) else None

    @property
    def may_be_brightfield(self) -> bool:
        return self.scene.find_rgb_indices() is not None

    @cached_property
    def reader(self) -> SlideReader:
        """The reader of the first plane."""
        reader = self.scene.create_reader(self.scene)
        if self.scene.sample_type != "uint8":
            scene_samples.fit_white_level(reader, self.scene.sample_type)
        return reader

    def open_sharpest(self) -> SlideReader:
        readers = [self.reader]
        for plane in self.planes[1:]:
            reader = plane.create_reader(plane)
            reader.white_level, reader.mpp = self.reader.white_level, self.reader.mpp
            readers.append(reader)
        return readers[scene_samples.find_sharpest(readers)] if len(readers) > 1 else self.reader


def open_scenes(path: Path, scenes: list[Scene]) -> SlideReader:
    """Return one reader for all the brightfield `scenes` of the file at `path`, each at its sharpest focal plane.

    Raises:
        NotBrightfieldError: If there is no brightfield scene.
        EvoslideError: If there are only associated images.
    """
    limits.require_within(path, len(scenes), MAX_IMAGES, "images", "Export its scenes separately.")
    # A user who exports one image may call it "case 7 overview".
    scenes = [scene for scene in scenes if not is_associated_name(scene.name, allow_prefix=len(scenes) > 1)]
    if not scenes:
        raise EvoslideError(f"{path} holds only associated images, such as a label. Give the file with the scan.")
    stacks = _drop_reduced_copies(_group_focal_planes(scenes))
    scaled_stacks = _drop_overviews(stacks)
    reasons = [_explain_refusal(stack, len(scaled_stacks) > 1) for stack in scaled_stacks]
    kept = [stack for stack, reason in zip(scaled_stacks, reasons, strict=True) if not reason]
    if not kept:
        raise NotBrightfieldError.for_slide(path, reasons[0])

    for stack in kept:
        if stack.mpp and stack.scene.mpp:
            require_square_pixels(path, *stack.scene.mpp)
    readers, mpps = [stack.open_sharpest() for stack in kept], [stack.mpp for stack in kept if stack.mpp]
    reader = CanvasReader(path, readers, has_scale=bool(mpps)) if len(readers) > 1 else readers[0]
    for count, cause in (
        (len(stacks) - len(scaled_stacks), "with an overview's scale or none"),
        (len(scaled_stacks) - len(kept), "of fluorescence or grey values"),
    ):
        if count:
            reader.warnings += (f"it has {pluralize(count, 'further image')} {cause}, left out",)
    if mpps and max(mpps) > MAX_UNREPORTED_SCALE_RATIO * min(mpps):
        reader.warnings += (f"its scenes have different scales, from {min(mpps):.3g} to {max(mpps):.3g} um/px",)
    return reader


def _group_focal_planes(scenes: list[Scene]) -> list[_FocalStack]:
    """Group consecutive scenes that the file declares to be focal planes, or that show the same area."""
    stacks: list[_FocalStack] = []
    for scene in scenes:
        stack = _FocalStack([scene])
        if stacks and _is_next_plane(stacks[-1], stack):
            stacks[-1].planes.append(scene)
        else:
            stacks.append(stack)
    return stacks


def _is_next_plane(stack: _FocalStack, candidate: _FocalStack) -> bool:
    scene = candidate.scene
    if scene.stack is not None:
        return scene.stack == stack.scene.stack
    has_same_size = scene.level_sizes[0] == stack.scene.level_sizes[0]
    if not (scene.may_be_plane and has_same_size and stack.may_be_brightfield and candidate.may_be_brightfield):
        return False
    previous = stack if len(stack.planes) == 1 else _FocalStack(stack.planes[-1:])
    return scene_samples.shows_same_area(previous.reader, candidate.reader)


def _drop_reduced_copies(stacks: list[_FocalStack]) -> list[_FocalStack]:
    """Drop thumbnails, and the levels of a pyramid that a converter has written as separate images."""

    def is_reduced_copy(stack: _FocalStack) -> bool:
        size = stack.scene.level_sizes[0]
        for other in by_size:
            base_size = other.scene.level_sizes[0]
            ratio = compute_size_ratio(base_size, size)
            has_same_aspect = ratio > 1.4 and is_reduced_size(base_size, size, ratio)
            if has_same_aspect and scene_samples.shows_same_area(other.reader, stack.reader):
                return True
        return False

    # The smallest candidate original is the cheapest to compare with.
    by_size = [stack for stack in stacks if stack.may_be_brightfield]
    by_size.sort(key=lambda stack: math.prod(stack.scene.level_sizes[0]))
    return [stack for stack in stacks if not (stack.may_be_brightfield and is_reduced_copy(stack))]


def _drop_overviews(stacks: list[_FocalStack]) -> list[_FocalStack]:
    """If any image has a plausible scale, drop those that have none or an overview's."""
    mpps = [stack.mpp for stack in stacks if stack.mpp]
    if not mpps:
        return stacks
    max_mpp = max(MIN_OVERVIEW_MPP, MIN_OVERVIEW_RATIO * min(mpps))
    return [stack for stack in stacks if stack.mpp and stack.mpp <= max_mpp]


def _explain_refusal(stack: _FocalStack, has_other_scenes: bool) -> str:
    """Return why `stack` is not brightfield, or "". Tiling checks the thumbnail of a lone colour scene."""
    scene = stack.scene
    if not stack.may_be_brightfield:
        names = format_list(channel.name for channel in scene.channels if channel.name)
        return f"it has {pluralize(len(scene.channels), 'channel')}" + (f": {names}" if names else "")
    if scene.is_rgb8 and not has_other_scenes:
        return ""
    blocks = scene_samples.sample_blocks(stack.reader, applies_alpha=scene.is_rgb8)[1]
    if scene_samples.has_dark_background(blocks, scene.is_rgb8):
        return "its background is dark"
    is_grey = (scene.channels or has_other_scenes) and scene_samples.is_grey(blocks)
    return "it has no colour" if is_grey else ""
