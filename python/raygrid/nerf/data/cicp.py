"""Converts to sRGB, with ffmpeg, from the colour spaces that ITU-T H.273's code points name.

Video uses these codes, and so do HEIC, AVIF and PNG. HDR's reference white, of 203 nits, is from
Report ITU-R BT.2408.
"""

import subprocess

from PIL import Image

from raygrid._core.extras import import_extra

# ffmpeg's names for the codes that need converting. Television's own primaries and curves are shown
# as sRGB's, as players on a computer show them.
PRIMARIES = {"bt470m": 4, "film": 8, "bt2020": 9, "smpte431": 11, "smpte432": 12}
TRANSFERS = {"linear": 8, "smpte2084": 16, "arib-std-b67": 18}
HDR_TRANSFERS = 16, 18
_SRGB_PRIMARIES, _BT2020_PRIMARIES, _SRGB_TRANSFER = 1, 9, 13
_WHITE_NITS, _PEAK_NITS = 203, 1000
_KNEE = 0.75
"""Light up to this share of white is kept as it is, and the rest is rolled off."""


def srgb_filters(primaries: int, transfer: int) -> str:
    """ffmpeg's chain of filters to sRGB. It is empty if the colours need no converting.

    Args:
        primaries: the code of the colour primaries.
        transfer: the code of the transfer curve.
    """
    is_hdr = transfer in HDR_TRANSFERS
    if primaries not in PRIMARIES.values():
        primaries = _BT2020_PRIMARIES if is_hdr and primaries != 1 else _SRGB_PRIMARIES
    if transfer not in TRANSFERS.values():
        transfer = _SRGB_TRANSFER
    if (primaries, transfer) == (_SRGB_PRIMARIES, _SRGB_TRANSFER):
        return ""
    # Only without agamma does HLG's system gamma act on luminance, as BT.2100 defines it.
    to_linear = f"zscale=t=linear:npl={_WHITE_NITS}:agamma=0"
    # A fixed peak gives a point the same colour in every frame.
    tone_map = f"tonemap=mobius:param={_KNEE}:desat=0:peak={_PEAK_NITS / _WHITE_NITS}"
    return ",".join(
        [
            f"setparams=color_primaries={primaries}:color_trc={transfer}",
            "format=gbrp|gbrp16le",  # zscale refuses subsampled chroma at an odd size.
            f"{to_linear},format=gbrpf32le,zscale=p=bt709",
            *[tone_map] * is_hdr,
            "zscale=t=iec61966-2-1,format=gbrp",
        ]
    )


def filtered(image: Image.Image, filters: str) -> Image.Image:
    """An RGB picture after ffmpeg's filters.

    Args:
        image: the picture.
        filters: from `srgb_filters`.
    """
    ffmpeg = import_extra("imageio_ffmpeg", "colmap", "converting a photo's colours to sRGB")
    raw = "-f", "rawvideo", "-pix_fmt", "rgb24"
    source = *raw, "-s", f"{image.width}x{image.height}", "-i", "-"
    command = ffmpeg.get_ffmpeg_exe(), "-v", "error", *source, "-vf", filters, *raw, "-"
    result = subprocess.run(command, input=image.tobytes(), capture_output=True, check=False)
    if result.returncode != 0:
        cause = result.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise ValueError(f"ffmpeg cannot convert its colours to sRGB: {cause}")
    return Image.frombytes("RGB", image.size, result.stdout)
