"""causal_lm_loss and fuse_head against the untouched model, which runs stock PyTorch."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import reference
from comparison import assert_all_close, noting
from flashloss.integrations.transformers import causal_lm_loss, fuse_head
from problems import labels_for, normal
from ranks import run_on_ranks
from routes import differentiate

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:fuse_head")

VOCABULARY = 101
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": SIZES | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},  # tied weights
    "llama": LLAMA,
    "qwen2": LLAMA,
    "gemma2": LLAMA | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "phi": LLAMA,  # a bias
}
# Of a tensor's norm. Stock itself rounds every logit, and their gradient, to the model's type.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}


def make_model(kind="llama", device="cpu"):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        initializer_range=0.3,  # so that the logits are large enough to feel a softcap
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
        use_cache=False,
        **CONFIGS[kind],
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model.to(device).train()


def make_batch(device="cpu", length=9):
    tokens = torch.randint(VOCABULARY, (3, length), device=device)
    labels = tokens.clone()
    labels[0, :4] = labels[2, -2:] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def assert_agree(got, expected, dtype=torch.float32):
    """Compares lists of tensors. A gradient that is zero but for rounding gets a share of all."""
    floor = 0.01 * torch.stack([tensor.float().norm() for tensor in expected]).mean()
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert ours.dtype == theirs.dtype
        error = (ours - theirs).float().norm() / (theirs.float().norm() + floor)
        assert error < TOLERANCES[dtype], f"tensor {index} of shape {tuple(ours.shape)}"


def compare_step(model, stock, batch, dtype=torch.float32, autocast=False, run=None):
    """Checks the loss and gradients of a training step, and returns both models' outputs."""
    outputs = []
    for each, call in [(model, model if run is None else run), (stock, stock)]:
        each.zero_grad()
        with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=autocast):
            outputs.append(call(**batch))
        (outputs[-1][0] * 0.75).backward()
    assert_agree([outputs[0][0]], [outputs[1][0]], dtype)
    assert_agree(gradients(model), gradients(stock), dtype)
    return outputs


def assert_fused(model, stock, batch, **options):
    ours, _ = compare_step(model, stock, batch, **options)
    assert ours.logits is None


def assert_unfused(model, stock, batch, reason):
    with pytest.warns(UserWarning, match=f"fuse_head computes the whole logits.*{reason}"):
        ours, theirs = compare_step(model, stock, batch)
    assert type(ours.logits) is torch.Tensor and torch.equal(ours.logits, theirs.logits)


def fused_copy(model):
    return fuse_head(copy.deepcopy(model))


def with_causal_lm_loss(model):
    model = copy.deepcopy(model)
    model.loss_function = causal_lm_loss
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("count", [None, 17, torch.tensor(17), torch.tensor([17])], ids=repr)
def test_causal_lm_loss(device, dtype, shifted, count):
    logits = normal((3, 8, VOCABULARY), dtype, device)[:, 1:].requires_grad_()
    labels = labels_for(logits, 2, ignore_index=-1)
    target = labels.roll(-1, 1).index_fill(1, torch.tensor([6], device=device), -1)
    keywords = {"num_items_in_batch": count, "ignore_index": -1, "output_attentions": False}
    if shifted:
        labels, keywords["shift_labels"] = None, target.flatten().cpu()
    loss = causal_lm_loss(logits, labels, VOCABULARY, **keywords)

    options = {"dim": 2, "ignore_index": -1, "normalizer": None if count is None else 17}
    expected = reference.cross_entropy(logits, target, {"loss": 0.75}, **options)
    assert_all_close(differentiate(loss, {"input": logits}, 0.75), expected)


def test_causal_lm_loss_rejects_labels_that_do_not_fit():
    logits = torch.zeros(2, 3, 5)
    with pytest.raises(ValueError, match=r"labels of shape \(2, 4\)"):
        causal_lm_loss(logits, torch.zeros(2, 4, dtype=torch.int64), 5)
    with pytest.raises(ValueError, match="needs labels or shift_labels"):
        causal_lm_loss(logits, None, 5)


def test_causal_lm_loss_neither_copies_the_logits_nor_syncs(cuda):
    logits = normal((4, 257, 32000), torch.bfloat16, cuda).requires_grad_()
    labels, count = labels_for(logits, 2), torch.tensor(900, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.autograd.grad(causal_lm_loss(logits, labels, 32000, count), logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes


@pytest.mark.parametrize("kind", CONFIGS)
def test_model_trains_as_stock(kind, device):
    stock, batch = make_model(kind, device), make_batch(device)
    ours, theirs = compare_step(with_causal_lm_loss(stock), stock, batch)
    assert torch.equal(ours.logits, theirs.logits)

    model = fused_copy(stock)
    assert_fused(model, stock, batch)
    count = torch.tensor(40, device=device)
    assert_fused(model, stock, batch | {"num_items_in_batch": count})
    assert_fused(model, stock, batch | {"shift_labels": batch["labels"].flip(0)})


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_fused_head_in_bfloat16(kind, device):
    stock, batch = make_model(kind, device), make_batch(device)
    assert_fused(fused_copy(stock), stock, batch, dtype=torch.bfloat16, autocast=True)
    stock.to(torch.bfloat16)
    assert_fused(fused_copy(stock), stock, batch, dtype=torch.bfloat16)


def test_fused_head_never_holds_the_logits(cuda):
    model = fuse_head(make_model("gemma2", cuda))
    model.resize_token_embeddings(1 << 17, mean_resizing=False)
    tokens = torch.randint(1 << 17, (512, 64), device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(input_ids=tokens, labels=tokens).loss.backward()
    assert torch.cuda.max_memory_allocated() - before < tokens.numel() * (1 << 17) * 4 / 4


@pytest.mark.parametrize("change", [with_causal_lm_loss, fused_copy])
def test_trainer_with_gradient_accumulation(change, device, tmp_path):
    pytest.importorskip("accelerate")
    stock = make_model("llama", device)
    model, start = change(stock), copy.deepcopy(stock)
    rows = torch.randint(VOCABULARY, (24, 9))
    # Batches keep different numbers of labels, so a mean of their means would differ.
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(9) < index % 8, -100)}
        for index, row in enumerate(rows)
    ]
    arguments = transformers.TrainingArguments(
        output_dir=tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )
    had_logits = []
    model.register_forward_hook(lambda _, __, output: had_logits.append(output.logits is not None))

    def train(each):
        trainer = transformers.Trainer(each, arguments, train_dataset=data)
        losses = trainer.train().training_loss, trainer.evaluate(data[:2])["eval_loss"]
        pairs = zip(each.parameters(), start.parameters(), strict=True)
        return torch.tensor(losses), [after - before for after, before in pairs]

    (losses, updates), (stock_losses, stock_updates) = train(model), train(stock)
    assert_agree([losses], [stock_losses])
    assert_agree(
        [torch.cat([u.flatten() for u in updates])],
        [torch.cat([u.flatten() for u in stock_updates])],
    )
    assert had_logits == [change is with_causal_lm_loss] * 12 + [True]


def test_accelerates_mixed_precision_stays_fused():
    operations = pytest.importorskip("accelerate.utils")
    stock = make_model()
    model = fused_copy(stock)
    model.forward = operations.convert_outputs_to_fp32(model.forward)
    assert_fused(model, stock, make_batch(), dtype=torch.bfloat16, autocast=True)


def test_other_calls_get_logits(device):
    stock, batch = make_model("gemma2", device), make_batch(device)
    model, tokens = fused_copy(stock), batch["input_ids"]
    expected = stock(tokens).logits
    assert_fused(model, stock, batch)
    assert torch.equal(model(tokens).logits, expected)
    with torch.no_grad():
        assert torch.equal(model(**batch).logits, stock(**batch).logits)
    ours, theirs = compare_step(model.eval(), stock.eval(), batch)
    assert torch.equal(ours.logits, theirs.logits)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), stock.generate(tokens, **options))


def test_outputs_keep_their_positions():
    stock, batch = make_model(), make_batch() | {"output_hidden_states": True}
    model = fused_copy(stock)
    for return_dict in (True, False):
        ours, theirs = compare_step(model, stock, batch | {"return_dict": return_dict})
        assert ours[1] is None and len(ours) == len(theirs)
        assert torch.equal(ours[2][-1], theirs[2][-1])


def test_frozen_head_and_gradient_checkpointing():
    stock = make_model()
    stock.lm_head.requires_grad_(False)
    model, batch = fused_copy(stock), make_batch()
    assert_fused(model, stock, batch)
    assert_fused(model, stock, batch, run=partial(checkpoint, model, use_reentrant=False))


def test_copies_are_fused_and_checkpoints_are_plain(tmp_path):
    stock, batch = make_model("gpt2"), make_batch()
    model = fuse_head(fused_copy(stock))  # twice is once
    assert_fused(model, stock, batch)
    model.save_pretrained(tmp_path)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    torch.nn.init.zeros_(model.lm_head.weight)
    for twin in twins:
        assert_fused(twin, stock, batch)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(stock)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_data_parallel_replica_uses_its_own_head():
    stock, batch = make_model(), make_batch()
    replica = fused_copy(stock)._replicate_for_data_parallel()
    replica.lm_head = replica.lm_head._replicate_for_data_parallel()
    replica.lm_head.weight = 2 * stock.lm_head.weight
    replica.lm_head.bias = None
    tokens = batch["input_ids"]
    assert torch.equal(replica(tokens).logits, 2 * stock(tokens).logits)
    assert replica(**batch).logits is None


def test_head_may_be_replaced_afterwards():
    stock = make_model()
    model = fused_copy(stock)
    stock.lm_head = torch.nn.Linear(32, VOCABULARY)
    model.lm_head = copy.deepcopy(stock.lm_head)
    assert_fused(model, stock, make_batch())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_interrupted_step_leaves_nothing_behind(error):
    def interrupt(*_):
        raise error

    stock, batch = make_model(), make_batch()
    model = fused_copy(stock)
    with model.model.register_forward_hook(interrupt), pytest.raises(error):
        model(**batch)
    assert torch.equal(model(batch["input_ids"]).logits, stock(batch["input_ids"]).logits)
    assert_fused(model, stock, batch)


@pytest.mark.parametrize("hooks_inside", [False, True])
def test_compiled_model_is_fused(hooks_inside):
    torch.compiler.reset()
    stock = make_model("gemma2")
    stock.model.layers = stock.model.layers[:0]  # they take long to compile, and change nothing
    model = fused_copy(stock)
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    compiled = torch.compile((lambda **batch: model(**batch)) if hooks_inside else model, **options)
    for length, stance in [(9, "default"), (12, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert_fused(model, stock, make_batch(length=length), run=compiled)
    tokens = make_batch()["input_ids"]
    assert torch.equal(model(tokens).logits, stock(tokens).logits)


class Processed(transformers.LlamaForCausalLM):
    """A model that no table of names could know: it applies `process` to the head's output."""

    def forward(self, input_ids, labels=None):
        hidden = self.model(input_ids).last_hidden_state
        logits = self.process(self.lm_head(hidden))
        loss = self.criterion(logits, labels[:, -logits.size(1) :])
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    def criterion(self, logits, labels):
        return self.loss_function(logits, labels, logits.shape[-1])


def processed(process, criterion=None):
    model = Processed(make_model().config).train()
    model.process = process
    if criterion is not None:
        model.criterion = criterion
    return model


def overwrite_a_class(logits):
    logits[..., 0] = -5.0
    return logits


def scale_through_an_alias(logits):
    alias = logits
    alias /= 2
    return logits


def write_after_deriving(logits):
    doubled = logits * 2
    logits.zero_()
    return doubled


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return logits * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


KNOWN = {
    "scale": lambda x: 0.5 * torch.div(x * 3, 4.0),
    "softcap": lambda x: (torch.tanh(x * 0.7 / 2) * 2).div(0.8),
    "bare tanh": lambda x: x.tanh(),
    "casts": lambda x: x.to(x.device).float().contiguous().to(torch.float32),
    "last tokens": lambda x: x[:, -5:].contiguous(),
    "padded vocabulary": lambda x: x[..., :-1],
    "views": lambda x: x.view(-1, x.size(-1)).reshape(x.shape),
}
UNKNOWN = {
    "negative scale": lambda x: x * -1,
    "tensor as scale": lambda x: torch.linspace(1, 2, VOCABULARY) * x,
    "offset": lambda x: x / 2 + torch.arange(VOCABULARY) / 50,
    "two caps": lambda x: torch.tanh(x.tanh() * 3),
    "rounding": lambda x: x.div(0.5, rounding_mode="floor") + x,
    "narrowing": lambda x: x.to(torch.bfloat16).float(),
    "function": lambda x: F.log_softmax(x.clamp(max=1), -1),
    "list": lambda x: torch.cat([x, x], dim=-1),
    "comparison": lambda x: torch.where(x > 0, x, -x),
    "fancy index": lambda x: x[torch.tensor([2, 0, 1])],
    "overwrite": overwrite_a_class,
    "alias": scale_through_an_alias,
    "late write": write_after_deriving,
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_processing_is_fused(name):
    stock, batch = processed(KNOWN[name]), make_batch()
    batch["labels"].clamp_(max=VOCABULARY - 2)
    assert_fused(fused_copy(stock), stock, batch)


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_processing_is_right_unfused(name):
    stock = processed(UNKNOWN[name])
    assert_unfused(fused_copy(stock), stock, make_batch(), "the model does more")


def test_models_own_cross_entropy_is_fused():
    loss = torch.nn.CrossEntropyLoss(torch.rand(VOCABULARY), reduction="sum", label_smoothing=0.1)

    def criterion(logits, labels):
        return loss(logits[..., :-1, :].contiguous().view(-1, VOCABULARY), labels[:, 1:].flatten())

    stock = processed(lambda x: x, criterion)
    assert_fused(fused_copy(stock), stock, make_batch())


def test_users_loss_function_is_kept():
    def loss_function(logits, labels, vocab_size):
        return causal_lm_loss(logits, labels, vocab_size) + logits.logsumexp(-1).square().mean()

    stock = make_model()
    stock.loss_function = loss_function
    assert_unfused(fused_copy(stock), stock, make_batch(), "the model does more")


def test_what_autograd_could_not_follow_is_refused():
    with pytest.raises(RuntimeError, match="custom autograd.Function"):
        fuse_head(processed(ReverseGradient.apply))(**make_batch())

    model, inputs = fuse_head(processed(lambda x: (inputs[0].mul_(2), x)[1])), []
    model.lm_head.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    with pytest.raises(RuntimeError, match="in place between the head and the loss"):
        model(**make_batch())


def test_heads_with_arithmetic_of_their_own_are_right_unfused():
    class Doubling(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*arguments, **keywords or {})
                return 2 * result if function is F.linear else result

    stock, batch = make_model(), make_batch()
    model = fused_copy(stock)
    heads = model.lm_head, stock.lm_head
    for head in heads:
        head.weight = Doubling(head.weight.detach())
    assert_unfused(model, stock, batch, "tensor subclass")
    for head in heads:
        head.forward = partial(lambda forward, input: forward(input).sin(), head.forward)
    assert_unfused(model, stock, batch, "does not run torch.nn.Linear's forward")


def test_hooks_on_the_head_take_effect():
    stock, batch = make_model(), make_batch()
    model = fused_copy(stock)
    heads = model.lm_head, stock.lm_head
    for head in heads:
        head.register_forward_pre_hook(lambda _, arguments: arguments[0] * 2)
    assert_fused(model, stock, batch)
    for register, hook in [
        (torch.nn.Module.register_forward_hook, lambda _, __, output: output.relu()),
        (torch.nn.Module.register_full_backward_hook, lambda _, inputs, __: (inputs[0] * 3,)),
    ]:
        with register(heads[0], hook), register(heads[1], hook):
            assert_unfused(model, stock, batch, "a hook")


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize("adapted", ["q_proj", "lm_head"])
def test_adapters(adapted, fuse_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        options = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=[adapted], **options))

    base = make_model()
    stock = adapt(copy.deepcopy(base))
    model = adapt(fuse_head(base)) if fuse_first else fuse_head(adapt(base))
    if adapted == "lm_head":
        assert_unfused(model, stock, make_batch(), "does not run torch.nn.Linear's forward")
    else:
        assert_fused(model, stock, make_batch())


def test_model_without_a_head_is_refused():
    for model in (make_model().model, torch.nn.Linear(2, 2)):
        with pytest.raises(ValueError, match="get_output_embeddings"):
            fuse_head(model)


def sharded(model, head_unit, device, **options):
    """Applies FSDP2 to the layers, to the modules that `head_unit` names, and to the rest."""
    options["mesh"] = DeviceMesh.from_group(dist.group.WORLD, device)
    for layer in model.base_model.h if "GPT2" in type(model).__name__ else model.model.layers:
        fully_shard(layer, **options)
    if head_unit:
        fully_shard([model.get_submodule(name) for name in head_unit], **options)
    return fully_shard(model, **options)


def train_two_steps(model, batches):
    """Each step has two forwards before its backward. Gives the losses and local gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    outputs, results = [], []
    for pair in (batches[:2], batches[2:]):
        outputs += [model(**batch) for batch in pair]
        (outputs[-2].loss + outputs[-1].loss).backward()
        results += [getattr(each, "_local_tensor", each).clone() for each in gradients(model)]
        optimizer.step()
        optimizer.zero_grad()
    return outputs, results


def compare_data_parallel(device):
    torch.manual_seed(dist.get_rank())
    batches = [make_batch(device) for _ in range(4)]
    torch.manual_seed(0)

    def compare(model, stock, dtype=torch.float32, fused=True):
        (ours, got), (theirs, expected) = (train_two_steps(m, batches) for m in (model, stock))
        assert all((output.logits is None) == fused for output in ours)
        assert_agree([output.loss for output in ours], [output.loss for output in theirs], dtype)
        assert_agree(got, expected, dtype)

    for kind in ("gpt2", "llama", "qwen2", "gemma2"):
        base = make_model(kind, device)
        with noting(f"{kind} under DDP"):
            pair = fused_copy(base), copy.deepcopy(base)
            compare(*(DistributedDataParallel(each, broadcast_buffers=False) for each in pair))
        with noting(f"{kind} under FSDP2"):
            compare(sharded(fused_copy(base), [], device), sharded(base, [], device))

    tail = ["model.norm", "lm_head"]
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    for make, unit, options in [
        (lambda: make_model("phi"), ["lm_head"], {}),
        (lambda: make_model("llama"), tail, {}),
        (lambda: make_model("llama"), tail, {"mp_policy": mixed}),
        (lambda: make_model("gemma2"), ["model.embed_tokens", *tail], {}),
        (lambda: processed(UNKNOWN["negative scale"]), tail, {}),
    ]:
        for reshard in (True, False):
            base, options["reshard_after_forward"] = make().to(device), reshard
            fused = not isinstance(base, Processed)
            with noting(f"{type(base).__name__} with FSDP2 unit {unit}, {options}"):
                model = fuse_head(sharded(copy.deepcopy(base), unit, device, **options))
                dtype = torch.bfloat16 if "mp_policy" in options else torch.float32
                compare(model, sharded(base, unit, device, **options), dtype, fused)


def test_ddp_and_fsdp2(device, tmp_path):
    world_size, backend = (2, "gloo") if device == "cpu" else (1, "nccl")
    run_on_ranks(compare_data_parallel, world_size, backend, device, tmp_path)
