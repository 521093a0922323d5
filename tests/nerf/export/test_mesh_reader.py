"""Mesh files as other tools write them."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image

from raygrid import nerf

CORNERS = [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
PRIMARIES = np.eye(3)
VERTICES = "v 0 0 0\nv 1 0 0\nv 0 1 0\n"
PAINTED = "v 0 0 0 1 0 0\nv 1 0 0 0 1 0\nv 0 1 0 0 0 1\n"
MAPPED = "vt 1 1\nvt 0 1\nvt 0 0\nf 1/1 2/2 3/3\n"
MATERIAL = "mtllib a.mtl\nusemtl paint\n"


def corner_colours(path):
    mesh = nerf.load_mesh(path)
    assert mesh.vertices[mesh.faces].tolist() == [CORNERS]
    return None if mesh.colours is None else mesh.colours[mesh.faces[0]].numpy()


def test_other_tools_meshes_keep_their_placement_and_paint(tmp_path):
    plain, painted = trimesh.creation.box(), trimesh.creation.box()
    texture = trimesh.visual.material.PBRMaterial(
        baseColorTexture=Image.new("RGB", (2, 2), "#ff8000")
    )
    painted.visual = trimesh.visual.TextureVisuals(np.full((8, 2), 0.5), texture)
    scene = trimesh.Scene(plain)
    scene.add_geometry(painted, transform=trimesh.transformations.translation_matrix([5, 0, 0]))
    scene.export(tmp_path / "two.glb")
    loaded = nerf.load_mesh(tmp_path / "two.glb")
    moved = loaded.vertices[loaded.faces][..., 0] > 4
    assert (len(loaded.faces), int(moved.sum())) == (24, 36)
    assert np.allclose(loaded.colours[loaded.faces][moved], [1, 128 / 255, 0])
    for name in ("plain.stl", "plain.obj", "plain.ply"):
        plain.export(tmp_path / name)
        assert nerf.load_mesh(tmp_path / name).colours is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.ply", "text", "cannot read this mesh"),
        ("a.glb", "", "cannot read this mesh"),
        ("a.obj", "v 0 0 0\nf 1 2 3\n", "cannot read this mesh"),
        ("a.obj", "v nan 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "not finite"),
        ("a.blend", "", "must end with one of"),
    ],
)
def test_a_bad_mesh_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(nerf.RaygridError, match=f"{name}: .*{cause}"):
        nerf.load_mesh(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "material", "expected"),
    [
        (VERTICES + MAPPED, "", None),
        (MATERIAL + VERTICES + MAPPED, "Ns 250", None),
        (MATERIAL + VERTICES + MAPPED, "Kd 1 0.5 0", [1, 0.5, 0]),
        (MATERIAL + VERTICES + MAPPED, "Kd 0.8 0.8 0.8\nmap_Kd maps\\a b.png", [0, 0.2, 1]),
        (PAINTED + MAPPED, "", PRIMARIES),
        (MATERIAL + PAINTED + MAPPED, "Kd 0.8 0.8 0.8", PRIMARIES),
    ],
)
def test_an_obj_has_its_texture_or_its_vertices_colours_or_its_materials(
    tmp_path, text, material, expected
):
    (tmp_path / "maps").mkdir()
    Image.new("RGB", (2, 2), "#0033ff").save(tmp_path / "maps/a b.png")
    (tmp_path / "a.obj").write_text(text)
    (tmp_path / "a.mtl").write_text(f"newmtl paint\n{material}\n")
    colours = corner_colours(tmp_path / "a.obj")
    assert colours is None if expected is None else np.allclose(colours, expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_materials_whose_names_have_accents(tmp_path, encoding):
    (tmp_path / "a.obj").write_text(f"mtllib a.mtl\nusemtl é\n{VERTICES}{MAPPED}", encoding)
    (tmp_path / "a.mtl").write_text("newmtl é\nKd 1 0 0\nnewmtl è\nKd 0 1 0\n", encoding)
    assert np.allclose(corner_colours(tmp_path / "a.obj"), [1, 0, 0])


def test_a_lost_texture_is_named(tmp_path):
    (tmp_path / "a.obj").write_text(MATERIAL + VERTICES + MAPPED)
    (tmp_path / "a.mtl").write_text("newmtl paint\nmap_Kd lost.png\n")
    with pytest.warns(UserWarning, match=r"a\.obj: lost\.png is not in its folder"):
        assert corner_colours(tmp_path / "a.obj") is None


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.replace(" ", "\t").encode(),
        lambda text: text.replace("\n", "\r\n  ", 1).encode(),
        lambda text: f"  {text}# © café\n".encode("cp1252"),
    ],
)
def test_an_obj_as_editors_save_it(tmp_path, save):
    (tmp_path / "a.obj").write_bytes(save(PAINTED + "v 5 5 5 1 1 1\nf 1 2 3\n"))
    assert np.allclose(corner_colours(tmp_path / "a.obj"), PRIMARIES)


def write_ply(path, faces, painted=False):
    """As Blender does, with texture coordinates and no texture."""
    names = [f"float {name}" for name in "xyzst"]
    names += ["uchar red", "uchar green", "uchar blue"] * painted
    lines = ["ply", "format binary_little_endian 1.0", "element vertex 3"]
    lines += [f"property {name}" for name in names]
    lines += [f"element face {len(faces)}", "property list uchar uint vertex_indices"]
    content = "\n".join([*lines, "end_header\n"]).encode()
    for corner, colour in zip(CORNERS, PRIMARIES, strict=True):
        content += np.array([*corner, 1 - corner[0], corner[1]], "<f4").tobytes()
        content += (255 * colour).astype("u1").tobytes() * painted
    rows = (bytes([len(face)]) + np.array(face, "<u4").tobytes() for face in faces)
    path.write_bytes(content + b"".join(rows))
    return path


def test_a_plys_texture_coordinates_are_not_its_colours(tmp_path):
    assert corner_colours(write_ply(tmp_path / "a.ply", [[0, 1, 2]])) is None
    assert np.allclose(corner_colours(write_ply(tmp_path / "a.ply", [[0, 1, 2]], True)), PRIMARIES)


def test_a_binary_ply_of_mixed_polygons_gets_advice(tmp_path):
    with pytest.raises(nerf.RaygridError, match="export it as triangles"):
        nerf.load_mesh(write_ply(tmp_path / "a.ply", [[0, 1, 2], [0, 1, 2, 0]]))


@pytest.fixture
def gltf(tmp_path):
    """A triangle with a texture, a factor and colours at its vertices, in files of their own."""
    Image.new("RGB", (2, 2), (255, 255, 128)).save(tmp_path / "my é.png")
    (tmp_path / "my é.bin").write_bytes(np.array([CORNERS, PRIMARIES], "<f4").tobytes())
    paint = {"baseColorFactor": [0.2, 1, 1, 1], "baseColorTexture": {"index": 0}}
    attributes = {"POSITION": 0, "COLOR_0": 1, "TEXCOORD_0": 2}
    return {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": attributes, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": paint}],
        "textures": [{"source": 0}],
        "images": [{"uri": "my%20%C3%A9.png"}],
        "buffers": [{"uri": "my%20%C3%A9.bin", "byteLength": 72}],
        "bufferViews": [{"buffer": 0, "byteOffset": at, "byteLength": 36} for at in (0, 36)],
        "accessors": [
            {"bufferView": view, "componentType": 5126, "count": 3, "type": kind}
            for view, kind in ((0, "VEC3"), (1, "VEC3"), (0, "VEC2"))
        ],
    }


@pytest.mark.parametrize("whole", [int, float])
def test_a_gltfs_colours_multiply_in_linear_light(tmp_path, gltf, whole):
    gltf = json.loads(json.dumps(gltf), parse_int=whole)
    (tmp_path / "a.gltf").write_text(json.dumps(gltf), "utf-8-sig")
    assert np.allclose(corner_colours(tmp_path / "a.gltf"), np.diag([0.4845, 1, 0.502]), atol=1e-3)


def test_a_gltf_whose_vertices_are_lost_or_compressed_is_refused(tmp_path, gltf):
    del gltf["accessors"][0]["bufferView"]  # As when an extension holds them.
    (tmp_path / "a.gltf").write_text(json.dumps(gltf))
    with pytest.raises(nerf.RaygridError, match="export it without compression"):
        nerf.load_mesh(tmp_path / "a.gltf")
    (tmp_path / "my é.bin").unlink()
    with pytest.raises(nerf.RaygridError, match=r"my é\.bin is not in its folder"):
        nerf.load_mesh(tmp_path / "a.gltf")
