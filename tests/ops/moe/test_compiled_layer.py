import torch
from formulas import assert_near
from support import to_npu

import torch_npu


def layer(x, logits, weight):
    shares, experts, _ = torch_npu.npu_moe_gating_top_k(logits, 2)
    rows, slots, ends, _ = torch_npu.npu_moe_init_routing_v2(x, experts, expert_num=4, expert_tokens_num_flag=True)
    (rows,) = torch_npu.npu_grouped_matmul([rows], [weight], group_list=ends, split_item=2, group_type=0)
    spread = torch_npu.npu_moe_token_unpermute(*torch_npu.npu_moe_token_permute(x, experts), shares)
    return torch_npu.npu_moe_token_unpermute(rows, slots, shares) + spread


def test_one_graph_serves_every_number_of_tokens():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (5, 600):
        x, logits, weight = torch.randn(tokens, 8), torch.randn(tokens, 4), torch.randn(4, 8, 8)
        shares, chosen = logits.softmax(1).topk(2)
        expected = torch.einsum("tk,th,tkhn->tn", shares, x, weight[chosen] + torch.eye(8))
        assert_near(compiled(*to_npu((x, logits, weight))), expected)
    assert len(graphs) == 1
