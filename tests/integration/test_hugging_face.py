"""transformers, accelerate and peft, unmodified, on tiny random models."""

import copy

import pytest
import torch

import torch_npu

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,  # large enough for the context to decide the next token
    "pad_token_id": 0,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
KINDS = ["llama", "qwen3_moe"]


def tiny_model(kind="llama", dropout=0.0, **options):
    torch.manual_seed(0)
    sizes = SIZES | EXPERTS if kind == "qwen3_moe" else SIZES
    config = transformers.AutoConfig.for_model(kind, attention_dropout=dropout, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def prompts(lengths=(9, 4, 7)):
    """Padded on the left."""
    tokens = torch.randint(1, 96, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return transformers.BatchEncoding({"input_ids": tokens * mask, "attention_mask": mask.long()})


def generated(model, inputs, **options):
    return model.eval().generate(**inputs.to(model.device), max_new_tokens=8, do_sample=False, **options).tolist()


@pytest.fixture
def flash_layouts(monkeypatch):
    """The layout of each call that transformers makes to `npu_fusion_attention`."""
    from transformers.integrations import npu_flash_attention

    layouts = []

    def recorded(*args, **kwargs):
        layouts.append(kwargs.get("input_layout") or args[4])
        return torch_npu.npu_fusion_attention(*args, **kwargs)

    monkeypatch.setattr(npu_flash_attention, "npu_fusion_attention", recorded)
    return layouts


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", KINDS)
def test_generate_gives_the_tokens_of_the_cpu(kind, attention):
    model = tiny_model(kind, attn_implementation=attention)
    expected = generated(model, prompts())
    assert generated(model.to("npu"), prompts()) == expected


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}])
def test_generation_strategies(options):
    model = tiny_model()
    expected = generated(model, prompts(), **options)
    assert generated(model.to("npu"), prompts(), **options) == expected


def test_sampling_follows_the_seed():
    model, inputs = tiny_model().to("npu").eval(), prompts().to("npu")

    def sample(seed):
        transformers.set_seed(seed)
        return model.generate(**inputs, max_new_tokens=8, do_sample=True, top_k=20, top_p=0.9).tolist()

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize(("lengths", "layout"), [((9, 4, 7), "TND"), ((6, 6), "BSND")])
@pytest.mark.parametrize("kind", KINDS)
def test_generate_through_ascend_flash_attention(kind, lengths, layout, tmp_path, flash_layouts):
    model = tiny_model(kind).half().float()  # flash attention takes half precision only
    model.save_pretrained(tmp_path)
    flash = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="flash_attention_2", dtype=torch.float16, device_map="npu"
    )
    assert generated(flash, prompts(lengths)) == generated(model, prompts(lengths))
    assert set(flash_layouts) == {layout}


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_through_ascend_flash_attention(kind, flash_layouts):
    def gradients(model):
        inputs = prompts().to(model.device)
        labels = inputs.input_ids.masked_fill(inputs.attention_mask.cumsum(1) < 2, -100)
        model(**inputs, labels=labels).loss.backward()
        return [parameter.grad.cpu().float() for parameter in model.parameters()]

    model, flash = tiny_model(kind), tiny_model(kind, attn_implementation="flash_attention_2", dtype=torch.float16)
    flash.load_state_dict(model.state_dict())
    torch.testing.assert_close(gradients(flash.to("npu")), gradients(model), rtol=1e-2, atol=2e-3)
    assert set(flash_layouts) == {"TND"}


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing` is deprecated")
def test_trainer_in_bfloat16_resumes_where_it_stopped(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in prompts([12] * 8).input_ids]

    def train(folder, checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=6,
            save_steps=3,
            logging_steps=1,
            learning_rate=3e-3,
            per_device_train_batch_size=4,
            bf16=True,
            gradient_checkpointing=True,
            report_to=[],
            disable_tqdm=True,
        )
        model, dtypes = tiny_model(dropout=0.1), set()  # dropout needs the saved generator
        model.lm_head.register_forward_hook(lambda module, inputs, logits: dtypes.add(logits.dtype))
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert (model.device.type, dtypes, model.is_gradient_checkpointing) == ("npu", {torch.bfloat16}, True)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], model.cpu().state_dict()

    losses, weights = train("whole")
    resumed_losses, resumed_weights = train("resumed", str(tmp_path / "whole" / "checkpoint-3"))
    assert losses[-1] < losses[0] - 1
    assert resumed_losses == losses
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


def test_a_lora_step_is_that_of_the_cpu(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    untrained = peft.get_peft_model(tiny_model(), config)

    def stepped(device):
        model, inputs = copy.deepcopy(untrained).to(device), prompts([8, 8]).to(device)
        model(**inputs, labels=inputs.input_ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return model

    expected, model = stepped("cpu"), stepped("npu")
    found = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, expected.state_dict())
    changed = [name for name, value in untrained.state_dict().items() if not value.equal(found[name])]
    assert len(changed) == 4 and all("lora_B" in name for name in changed)

    model.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(tiny_model().to("npu"), tmp_path).merge_and_unload()
    assert generated(merged, prompts()) == generated(expected, prompts())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float16, torch.float32])
def test_routers_count_their_experts_with_histc(dtype):
    experts = torch.tensor([0, 3, 3, 1, 3, 4], dtype=dtype, device="npu")
    counts = torch.histc(experts, bins=4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (dtype, [1, 1, 0, 3])
    assert torch.histc(experts, 5, out=counts).tolist() == [1, 1, 0, 3, 1]
