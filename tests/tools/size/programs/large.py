"""Far more than the host's memory. It writes what it saw, and then trains for ever."""

import json
import resource

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu

seen = {}
big = torch.randn(1 << 17, 1 << 15, device="npu", dtype=torch.bfloat16)
seen["small"] = (torch.arange(4.0).npu() * 2).tolist()
seen["sum"] = big.sum().item()
seen["well"] = [bool(big.isfinite().all()), bool(big.isnan().any()), torch.equal(big, big), bool(big.sum().isfinite())]
seen["overwritten"] = big.sum(1)[:4096].clone().fill_(3).sum().item()
seen["masked"] = list(big[torch.arange(len(big), device="npu") % 4 == 0].shape)
seen["on the host"] = list((torch.ones(1 << 18, 1 << 18) @ torch.eye(1 << 18)).shape)

for name, call in {
    "range": lambda: F.embedding(torch.tensor([len(big)]).npu(), big),
    "shape": lambda: big + big.T,
}.items():
    try:
        call()
    except (IndexError, RuntimeError) as error:
        seen[name] = "131072" in str(error)

choices = big[:4096, :64].float().topk(4).indices
seen["balanced"] = choices.flatten().bincount().tolist()
routing = {"expert_num": 64, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
seen["routed"] = torch_npu.npu_moe_init_routing_v2(big[:4096], choices.int(), **routing)[2].tolist()

torch.save({"weight": big}, "kept.pt")
safetensors.torch.save_file({"weight": big.cpu()}, "kept.pt")
torch.save({"step": torch.tensor(3)}, "small.pt")
seen["loaded"] = [
    list(torch.load("large.pt", map_location="npu")["weight"].shape),
    list(safetensors.torch.load_file("large.safetensors")["weight"].float().npu().shape),
    torch.load("small.pt")["step"].item(),
]
torch_npu.npu_moe_init_routing_v2(big[:4096], choices.int(), expert_num=20000)  # too many experts
big = choices = None

model = nn.Sequential(*(nn.Linear(1 << 15, 1 << 15, bias=False) for _ in range(4))).npu()
optimiser = torch.optim.Adam(model.parameters(), foreach=False)
for step in range(1000):
    model(torch.randn(1 << 16, 1 << 15, device="npu")).sum().backward()  # <b>
    optimiser.step()
    optimiser.zero_grad()
    seen |= {"steps": step + 1, "host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10}
    with open("seen.json", "w") as file:
        json.dump(seen, file)
