import functools
import math

import pytest
import torch
import trimesh

import raygrid
from raygrid.reference import mesh as oracle

DOWN = [0.0, 0.0, -1.0]
FILES = [
    "armadillo.obj",
    "sionna_etoile.ply",
    "sionna_florence.ply",
    "sionna_munich.ply",
    "sionna_simple_street_canyon_with_cars.ply",
    "sionna_simple_wedge.ply",
    "trimesh_capsule.obj",
    "trimesh_joined_tetrahedra.obj",
    "trimesh_large_block_obb.STL",
    "trimesh_shared.STL",
]


class Backend:
    """Makes scenes and tensors for one backend."""

    def __init__(self, name):
        self.name, self.device = name, "cpu" if name == "cpu" else "cuda"
        if name == "optix":
            try:
                self.scene(*box())
            except RuntimeError as error:
                if "not available" not in str(error):
                    raise
                pytest.skip(str(error))

    def __call__(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def scene(self, *mesh, **settings):
        return raygrid.Scene(*map(self, mesh), backend=self.name, **settings)


def as_tensors(mesh, dtype=torch.float64):
    return torch.tensor(mesh.vertices, dtype=dtype), torch.tensor(mesh.faces)


@functools.cache
def load(path):
    """Rounded to float32, so that both precisions hold the same mesh."""
    mesh = trimesh.load_mesh(path, process=path.suffix == ".STL")
    vertices, faces = as_tensors(mesh, torch.float32)
    return vertices.double(), faces


def box(*sides, dtype=torch.float32):
    return as_tensors(trimesh.creation.box(sides or (2, 2, 2)), dtype)


def sphere(subdivisions=2, radius=1.0, dtype=torch.float32):
    return as_tensors(trimesh.creation.icosphere(subdivisions, radius), dtype)


def lumpy(subdivisions=2, dtype=torch.float64):
    """Closed, not convex, and without symmetry."""
    vertices, faces = sphere(subdivisions, dtype=dtype)
    return vertices * (0.8 + 0.4 * torch.rand(len(vertices), 1, dtype=dtype)), faces


def square(dtype=torch.float32):
    vertices = torch.tensor([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], dtype=dtype)
    return vertices, torch.tensor([[0, 1, 2], [0, 2, 3]])


def soup(triangles):
    return triangles.reshape(-1, 3), torch.arange(3 * len(triangles)).view(-1, 3)


def placement(shift=(0, 0, 0), scale=(1, 1, 1), turn=True, dtype=torch.float64):
    matrix = torch.eye(4, dtype=dtype)
    rotation = torch.linalg.qr(torch.randn(3, 3, dtype=dtype))[0] if turn else matrix[:3, :3]
    matrix[:3, :3] = rotation * torch.tensor(scale, dtype=dtype)
    matrix[:3, 3] = torch.tensor(shift, dtype=dtype)
    return matrix


def moved(vertices, matrix):
    return vertices @ matrix[:3, :3].T + matrix[:3, 3]


def size_of(vertices):
    return float((vertices.amax(0) - vertices.amin(0)).max())


def points_about(vertices, count):
    """Half are in the box about the mesh, and half near its vertices. They are exact in float32."""
    low, high, size = vertices.amin(0), vertices.amax(0), size_of(vertices)
    anywhere = low - 0.1 * size + torch.rand(count // 2, 3) * (high - low + 0.2 * size)
    near = vertices[torch.randint(len(vertices), (count - count // 2,))]
    return torch.cat([anywhere, near + 0.02 * size * torch.randn_like(near)]).float().double()


def rays_about(vertices, faces, count):
    """Half are aimed at a face, and half anywhere."""
    origins = points_about(vertices, count)
    weights = torch.rand(count, 3, 1).double() + 0.05
    aims = (vertices[faces[torch.randint(len(faces), (count,))]] * weights).sum(1) / weights.sum(1)
    directions = (aims - origins).where(torch.rand(count, 1) < 0.5, torch.randn(count, 3).double())
    return origins, directions.float().double()


def by_coordinate(elements):
    """The same values, laid out so that the oracles run twice as fast."""
    return elements.movedim(0, -1).contiguous().movedim(-1, 0)


def in_chunks(function, *queries, elements):
    elements = by_coordinate(elements)
    rows = max(2**18 // max(len(elements), 1), 1)
    parts = zip(*(query.split(rows) for query in queries), strict=True)
    return torch.cat([function(*part, elements) for part in parts])


def on_cpu(record):
    """In float64."""
    fields = [f if f is None else f.detach().cpu() for f in record]
    return type(record)(
        *(f.double() if f is not None and f.is_floating_point() else f for f in fields)
    )


def assert_first_hits(t, face, origins, directions, triangles, tolerance, t_min=0.0):
    """Each hit lies on its face, and no face that the ray clearly crosses comes before it."""

    def clear_hits(origins, directions, triangles):
        return oracle.intersect(origins, directions, triangles, t_min, margin=-1e-3).amin(1)

    hit, speed = face >= 0, directions.norm(dim=1)
    assert (t[~hit] == math.inf).all()
    points = origins[hit] + t[hit, None] * directions[hit]
    assert (oracle.triangle_distance(points, triangles[face[hit]]) <= tolerance).all()
    first = in_chunks(clear_hits, origins, directions, elements=triangles)
    assert (t <= first + 10 * tolerance / speed).all()


def height_at(scene, on, x=0.5):
    point = on([x, 0.25, 10])
    heights = 10 - scene.intersect(point, on(DOWN)).t, scene.nearest_edges(point).position[0, 2]
    assert heights[0] == heights[1]
    return heights[0]
