"""Times the window index, window attention and QuadTree attention beside what PyTorch and
transformers offer, and checks the answers.

python benchmarks/attention.py [index] [windows] [indexed] [quadtree] [tower] [--device D]

On a GPU, upstream's QTAttB is timed too if `QuadtreeAttention` can be imported.
"""

import argparse
import copy
import importlib
import importlib.util
import statistics
from collections.abc import Callable
from functools import partial

import torch
from timing import eager_ms, graph_ms, wait
from torch import Tensor
from torch.nn.functional import avg_pool2d, scaled_dot_product_attention

import raygrid
from raygrid.compat import patch_qwen2_5_vl
from raygrid.reference import attention as oracle

GRIDS = {"image": [[1, 64, 64]], "video": [[64, 52, 92]]}
# Batch, size, heads, head size, topks, lepe.
QUADTREES = {
    "A": (1, (60, 80), 8, 32, (32, 16, 16), False),
    "B": (1, (104, 104), 8, 32, (16, 8, 8), False),
    "C": (128, (56, 56), 1, 64, (8, 8, 8, 8), True),
}


def report(
    name: str, work: Callable[[], object], device: torch.device, graph: bool = False
) -> None:
    line = f"  {name}: {eager_ms(work, device, 10 if device.type == 'cuda' else 3):.4g} ms"
    if graph and device.type == "cuda":
        line += f", from a graph {graph_ms(work, device):.4g}"
    print(line)


def report_both(
    name: str, forward: Callable[..., Tensor], inputs: list[Tensor], graph: bool = False
) -> None:
    with torch.no_grad():
        incoming = torch.randn_like(forward(*inputs))
        report(name, partial(forward, *inputs), incoming.device, graph)

    def both() -> object:
        # Fresh leaves, so that their gradients belong to the stream that is being captured.
        leaves = [t.detach().requires_grad_() for t in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, incoming)

    report(f"{name}, with backward", both, incoming.device, graph)
    if incoming.is_cuda and name == "raygrid":
        # PyTorch hands each backward pass to another thread, once for a whole model.
        with torch.autograd.set_multithreading_enabled(False):
            report(f"{name}, with backward on the caller's thread", both, incoming.device)


def check(found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((found.cpu().double() - expected.cpu()).norm() / expected.norm())
    if not error <= tolerance:
        raise SystemExit(f"wrong: relative error {error:.3g}")


def index_and_wait(grids: Tensor, device: torch.device) -> None:
    raygrid.window_index(grids, device=device)
    wait(device)


def fill_and_wait(device: torch.device) -> None:
    torch.ones(1, device=device)
    wait(device)


def index(device: torch.device) -> None:
    mixed = {
        f"{n} images": torch.cat([torch.ones(n, 1).long(), 2 * torch.randint(8, 33, (n, 2))], 1)
        for n in (32, 512)
    }
    if device.type == "cuda":
        print("the least that a call can take")
        report("one kernel of PyTorch's, waited for", partial(fill_and_wait, device), device)
    for name, grids in ({name: torch.tensor(own) for name, own in GRIDS.items()} | mixed).items():
        print(f"window index, {name}")
        found = raygrid.window_index(grids, device=device)
        if tuple(t.tolist() for t in found) != oracle.window_index(grids.tolist(), 2, 4):
            raise SystemExit("wrong index")
        report("raygrid", partial(index_and_wait, grids, device), device)
        if importlib.util.find_spec("transformers"):
            stock = importlib.import_module("transformers.vision_utils").get_vision_window_index
            report("transformers", partial(stock, grids, 2, 112, 14), device)


def windows_of(grids: list[list[int]], device: torch.device) -> None:
    _, starts = raygrid.window_index(grids, device=device)
    tokens, on_gpu = int(starts[-1]), device.type == "cuda"
    packed = torch.randn(
        tokens, 3, 16, 80, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32
    )
    angles = torch.rand(tokens, 40, device=device).repeat(1, 2) * 6
    turn, maps = (angles.cos(), angles.sin()), list(packed.unbind(1))
    first = [t[:64].double() for t in (*maps, *turn)]
    found = raygrid.window_attention(*maps, starts, *turn)[:64]
    check(
        found, oracle.window_attention(*first[:3], starts[:2], *first[3:]), 2e-2 if on_gpu else 1e-5
    )
    report_both(
        "raygrid, with rotary",
        lambda *qkv: raygrid.window_attention(*qkv, starts, *turn),
        maps,
        True,
    )

    def peer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if on_gpu:
            return torch.ops.aten._flash_attention_forward(
                q, k, v, starts, starts, 64, 64, 0, False, False
            )[0]
        return scaled_dot_product_attention(
            *(t.view(-1, 64, 16, 80).transpose(1, 2) for t in (q, k, v))
        )

    def rotated(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return peer(*(oracle.apply_rotary(t.float(), *turn).to(t.dtype) for t in (q, k)), v)

    name = "flash varlen" if on_gpu else "batched SDPA"
    report_both(name, peer, maps, True)
    report_both(f"{name}, with eager rotary", rotated, maps, True)


def windows(device: torch.device) -> None:
    for name in GRIDS if device.type == "cuda" else ["image"]:
        print(f"window attention, {name}")
        windows_of(GRIDS[name], device)


def indexed(device: torch.device) -> None:
    for name, (batch, (height, width), heads, dim, topks, _) in QUADTREES.items():
        cells, parents = height * width, height * width // 4
        # The four children of each key that a parent kept.
        kept = torch.randint(parents, (batch, parents, topks[-2], 1, heads), device=device)
        corner = kept // (width // 2) * 2 * width + kept % (width // 2) * 2
        lists = (corner + kept.new_tensor([0, 1, width, width + 1])[:, None]).flatten(2, 3)
        query, table = torch.randn(2, batch, cells, heads, dim, device=device)
        query = query.view(batch, parents, 4, heads, dim)
        score = raygrid.indexed_scores(query, table, lists)
        each = lists[:, :, None].expand_as(score).contiguous()
        for operator, first, own in (
            ("indexed_scores", query, lists),
            ("aggregate_values", score, each),
        ):
            print(f"{operator}, {name}")
            ours, plain = (partial(getattr(m, operator), index=own) for m in (raygrid, oracle))
            expected = getattr(oracle, operator)(
                first[:1, :50].double(), table[:1].double(), own[:1, :50]
            )
            check(ours(first, table)[:1, :50], expected, 1e-5)
            report_both("raygrid", ours, [first, table], True)
            if device.type == "cuda":
                torch.compiler.reset()
                report_both("compiled gather", torch.compile(plain), [first, table], True)


def peak_bytes(forward: Callable[..., Tensor], inputs: list[Tensor]) -> int:
    with torch.no_grad():
        incoming = torch.randn_like(forward(*inputs))
    leaves = [t.detach().requires_grad_() for t in inputs]
    torch.cuda.reset_peak_memory_stats(incoming.device)
    before = torch.cuda.memory_allocated(incoming.device)
    torch.autograd.grad(forward(*leaves), leaves, incoming)
    return torch.cuda.max_memory_allocated(incoming.device) - before


def quadtree_of(name: str, device: torch.device) -> None:
    batch, size, heads, dim, topks, lepe = QUADTREES[name]
    module = raygrid.QuadTreeAttention(heads, dim, topks, lepe=lepe).to(device)
    finest = torch.randn(3, batch, heads * dim, *size, device=device)
    maps = [avg_pool2d(x, 2**level) for x in finest for level in range(len(topks))]

    def attend(layer: torch.nn.Module, *maps: Tensor) -> Tensor:
        return layer(*(maps[i : i + len(topks)] for i in range(0, len(maps), len(topks))))

    corner = [avg_pool2d(finest[0, :1, :, :24, :24], 2**level) for level in range(len(topks))]
    twin, exact = copy.deepcopy(module).cpu().double(), [t.cpu().double() for t in corner]
    local = [c(v) for c, v in zip(reversed(twin.get_vs), exact, strict=True)] if lepe else None
    with torch.no_grad():
        expected = oracle.quadtree_attention(exact, exact, exact, heads, topks, twin.weight, local)
        check(module(corner, corner, corner), expected, 2e-3)
    layers = {"raygrid": module}
    if device.type == "cuda" and importlib.util.find_spec("QuadtreeAttention"):
        upstream = importlib.import_module("QuadtreeAttention.modules.quadtree_attention")
        layers["upstream"] = upstream.QTAttB(heads, dim, len(topks), topks, lepe=lepe).to(device)
    for label, layer in layers.items():
        # Upstream launches on the default stream, which a graph cannot capture.
        report_both(label, partial(attend, layer), maps, layer is module)
        if device.type == "cuda":
            peak = peak_bytes(partial(attend, layer), maps)
            print(f"  {label}, peak memory with backward: {peak / 2**20:.0f} MiB")
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    rows = [x.flatten(2).unflatten(1, (heads, dim)).mT.to(dtype).contiguous() for x in finest]
    if device.type == "cuda" or batch == 1:
        report_both("dense SDPA", scaled_dot_product_attention, rows)


def quadtree(device: torch.device) -> None:
    for name in QUADTREES:
        print(f"QuadTree attention, {name}")
        quadtree_of(name, device)


@torch.inference_mode()
def tower(device: torch.device) -> None:
    if device.type != "cuda" or not importlib.util.find_spec("transformers"):
        print("the tower needs a GPU and transformers")
        return
    qwen = importlib.import_module("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")
    config = qwen.Qwen2_5_VLVisionConfig(
        hidden_size=1280, intermediate_size=3420, out_hidden_size=3584
    )
    with device:
        stock = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).bfloat16()
    models = {"stock": stock, "raygrid": patch_qwen2_5_vl(copy.deepcopy(stock))}
    for name, grids in GRIDS.items():
        print(f"Qwen2.5-VL-7B's tower, {name}")
        grid = torch.tensor(grids, device=device)
        patches = torch.randn(int(grid.prod()), 1176, device=device, dtype=torch.bfloat16)
        expected, found = (model(patches, grid).pooler_output for model in models.values())
        check(found, expected.double(), 0.1)
        for label, model in models.items():
            times: list[float] = []
            while len(times) < 9 and sum(times) < 5000:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                model(patches, grid)
                end.record()
                end.synchronize()
                times.append(start.elapsed_time(end))
            print(f"  {label}: {statistics.median(times):.4g} ms")


def main() -> None:
    parts = {part.__name__: part for part in (index, windows, indexed, quadtree, tower)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    print(
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    for name in arguments.parts:
        torch.manual_seed(0)
        parts[name](device)


if __name__ == "__main__":
    main()
