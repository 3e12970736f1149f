"""One seeded random problem of any loss, and its check against the float64 reference."""

import contextlib
import math
import random

import torch

import distilling
import flashloss
import reference
from comparison import assert_all_close, loss_scale
from gemms import has_own_gemm, is_narrow, narrow_heads
from problems import (
    DTYPES,
    LAYOUTS,
    LONGEST_CPU_ROW_BYTES,
    PATHS,
    REDUCTIONS,
    head,
    labels_for,
    lay_out,
    learned,
    normal,
    picks_for,
    probabilities_for,
    random_head,
    uniform,
)
from reference import POINTWISE_LOSSES, target_for
from routes import (
    CALLS_UNTIL_HIT,
    SCALES,
    by_name,
    can_guess,
    check_linear,
    check_linear_log_probs,
    check_log_probs,
    check_token_loss,
    expected_by,
    one_pass,
    random_upstream,
    routes_to,
    run,
)

USUAL_ELEMENTS = 12_000
# Powers of two: float32's least, the greatest that a drawn value can take, and the greatest that
# leaves a result room for its sums.
LEAST, GREATEST, GREATEST_RESULT = -149, 123, 100


class Draw:
    """One problem. Every choice is recorded under a name, for the message of a failure."""

    def __init__(self, seed, device):
        self.random = random.Random(seed)
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        self.device, self.choices = device, {}
        self.contexts = contextlib.ExitStack()
        self.dtype = self.pick("dtype", DTYPES)
        self.options = {"reduction": self.pick("reduction", REDUCTIONS)}

    def pick(self, name, values, weights=None):
        (self.choices[name],) = self.random.choices(values, weights)
        return self.choices[name]

    def chance(self, name, probability):
        return self.pick(name, (True, False), (probability, 1 - probability))

    def size(self, largest):
        """From 1 to `largest`, evenly on a log scale, and often a whole number of packs."""
        size = int(math.exp(self.random.uniform(0, math.log(largest + 1))))
        return size - size % 8 if size > 8 and self.random.random() < 0.4 else size

    def shape(self, elements):
        sizes = []
        for _ in range(self.random.choices(range(4), (1, 10, 5, 3))[0]):
            sizes.append(self.size(max(1, elements // math.prod(sizes))))
        self.random.shuffle(sizes)
        self.choices["shape"] = tuple(sizes)
        return tuple(sizes)

    def view(self, name, tensor, may_expand=True):
        layouts = (*LAYOUTS, "expanded") if may_expand else LAYOUTS
        weights = [5] + [1] * (len(layouts) - 1)
        return lay_out(tensor, self.pick(f"{name} layout", layouts, weights))

    def maybe_option(self, name, values):
        if self.random.random() < 0.3:
            self.options[name] = self.pick(name, values)

    def maybe_weight(self, name, shape, broadcasts=True):
        if self.random.random() < 0.3:
            if broadcasts:
                shape = [size if self.random.random() < 0.6 else 1 for size in shape]
                shape = shape[self.random.randint(0, len(shape)) :]
            self.choices[name] = tuple(shape)
            self.options[name] = self.view(name, uniform(shape, self.dtype, self.device))

    def classes(self):
        kind = self.random.choices(("short", "medium", "path"), (45, 35, 20))[0]
        if kind == "path":
            longest = math.inf if self.device == "cuda" else LONGEST_CPU_ROW_BYTES
            path = self.random.choice([p for p in PATHS.values() if 0 < p.row_bytes <= longest])
            classes = int(path.classes(self.dtype) * self.random.uniform(0.7, 1.3)) + 1
        else:
            classes = self.size(170 if kind == "short" else 9000)
        self.choices["classes"] = classes
        return classes

    def scaling_options(self, scales):
        self.maybe_option("logit_scale", scales)
        self.maybe_option("softcap", (1.5, 30.0, 100.0))
        self.maybe_option("temperature", (0.5, 1.7))

    def language_model_options(self, samples, scales):
        self.scaling_options(scales)
        self.maybe_option("z_loss", (1e-4, 0.1))
        self.maybe_weight("sample_weight", samples)
        if self.options["reduction"] == "mean":
            self.maybe_option("normalizer", (0.5, 1000.0))

    def labels(self, x, dim, route):
        """Targets of a type that the route takes, and the ignore_index that goes with them."""
        dtypes = [torch.int64] * 3 + [torch.int32] * (route == "direct")
        dtypes += [torch.uint8] * (x.shape[dim] <= 250 and (route == "direct" or x.dim() == 2))
        dtype = self.pick("target dtype", dtypes)
        ignore_index = self.pick(
            "ignore_index", (0, 255) if dtype == torch.uint8 else (-100, -1, 0)
        )
        self.options["ignore_index"] = ignore_index
        target = labels_for(x, dim, None)
        share = self.pick("ignored", (0, 0.3, 0.9, 1), (5, 5, 2, 1))
        target.masked_fill_(torch.rand(target.shape, device=self.device) < share, ignore_index)
        return self.view("target", target.to(dtype))

    def height(self):
        """A logit that leaves the other classes, and so most targets, far below it."""
        return self.pick("height", (25, 40, 55, 90, 200))

    def make_special(self, x, dim, target, never=()):
        kinds = ("none", "masked", "offset", "confident", "ties", "wide", "nan", "garbage", "far")
        shares = zip(kinds, (6, 2, 1, 1, 1, 1, 0.5, 1, 1), strict=True)
        kind = self.pick("special", kinds, [share * (kind not in never) for kind, share in shares])
        noise = torch.rand(x.shape, device=self.device)
        chosen = noise == noise.amax(dim, keepdim=True)
        if kind == "masked":
            x.masked_fill_((noise < self.pick("masked", (0.1, 0.999))) & ~chosen, -math.inf)
        elif kind == "offset":
            x += self.pick("offset", (1000, -1000))
        elif kind == "confident":
            x.masked_fill_(chosen, 35)
            if target.is_floating_point():
                return
            kept = target != self.options["ignore_index"]
            x.scatter_(dim, (target.long() * kept).unsqueeze(dim), 60)
        elif kind == "far":
            x.masked_fill_(chosen, self.height())
        elif kind == "ties":
            x.div_(4).round_()
        elif kind == "wide":
            x *= 40
        elif kind == "nan" and x.shape[dim] > 1:
            x.masked_fill_(noise == noise.max(), math.nan)
        elif kind == "garbage" and not target.is_floating_point():
            ignored = target.long() == self.options["ignore_index"]
            x.masked_fill_(ignored.unsqueeze(dim), self.pick("garbage", (math.nan, math.inf)))

    def over_classes(self, loss, route):
        classes = self.classes()
        samples = self.shape(max(3, USUAL_ELEMENTS // classes))
        dim = min(1, len(samples))
        has_extras = (loss, route) == ("cross_entropy", "direct") and self.chance("extras", 0.6)
        if has_extras:
            dim = self.options["dim"] = self.pick("dim", range(len(samples) + 1))
        x = normal((*samples[:dim], classes, *samples[dim:]), self.dtype, self.device)
        soft = loss == "cross_entropy" and self.chance("probabilities", 0.2)
        if soft:
            target = self.view("target", probabilities_for(x, dim))
            target = target.detach().requires_grad_(self.chance("target gradient", 0.5))
        else:
            target = self.labels(x, dim, route)
        self.make_special(x, dim, target)
        self.maybe_weight("weight", (classes,), broadcasts=False)
        if loss == "cross_entropy":
            self.maybe_option("label_smoothing", (0.1, 0.5, 1.0))
        if has_extras:
            special = self.choices["special"]
            self.language_model_options(samples, (0.3, 2.0) if special == "masked" else (0.3, -2.0))
            if not soft and special != "nan":
                self.maybe_option("return_stats", [True])
        # Expanding would carry an ignored row's garbage, or one masked class, everywhere.
        return self.view("input", x, self.choices["special"] == "none"), target

    def pointwise(self, loss, route):
        entry = POINTWISE_LOSSES[loss]
        shape = self.shape(USUAL_ELEMENTS)
        x, y = entry.problem(shape, self.dtype, self.device)

        def any_of(values):
            choices = torch.tensor(values, dtype=self.dtype).to(self.device)
            return choices[torch.randint(len(values), shape, device=self.device)]

        if self.chance("labels", 0.5):
            y = any_of(entry.labels)
        if self.chance("hard", 0.3):
            x = any_of(entry.hard_inputs)
        for name in entry.weights:
            if route in routes_to(loss, [name]):
                self.maybe_weight(name, shape)
            if name in self.options:
                self.options[name] = entry.weight_of(self.options[name], x)
        self.options |= self.pick("options", ({}, *entry.options))
        y = target_for(self.options, y)
        if route == "direct" and not self.options.get("log_target"):
            others = [torch.float32] * (self.dtype.itemsize == 2)
            others += [torch.int64, torch.int8] * self.choices["labels"]
            y = y.to(self.pick("target dtype", [self.dtype] * 4 + others))
        y = self.view("target", y).detach()
        if y.is_floating_point() and not self.choices["hard"]:
            y.requires_grad_(self.chance("target gradient", 0.3))
        return self.view("input", x), y

    def upstream(self, loss, x, options):
        upstream = random_upstream(loss, x, options)
        if self.options["reduction"] != "none" or self.chance("stride 0 upstream", 0.2):
            upstream["loss"] = self.pick("upstream", (1.0, 1.0, -0.375, 1024.0))
        return upstream

    def times_power(self, name, values, power):
        """Often each element takes a lower power of its own. The input's type holds the result."""
        if not torch.is_tensor(values):
            return torch.tensor(values * 2.0**power, dtype=torch.float64).to(self.dtype).item()
        lowest = LEAST if self.chance(f"{name} of all sizes", 0.5) else power
        powers = torch.randint(lowest, power + 1, values.shape, device=self.device)
        return (values.double() * powers.double().exp2()).to(values.dtype)

    def stretch(self, upstream):
        """Often moves the upstream gradients, and a weight, to anywhere in float32's range."""
        has_no_room = self.dtype == torch.float16 or self.choices.get("hard")
        if has_no_room or not self.chance("whole range", 0.4):
            return upstream
        upstream, weight_power = by_name(upstream), 0
        names = [name for name in ("sample_weight", "weight") if name in self.options]
        is_soft = self.choices.get("probabilities") or "label_smoothing" in self.options
        is_mean = self.options.get("reduction") == "mean"
        if ("classes" in self.choices and (is_soft or is_mean)) or (
            is_mean and self.options.get("z_loss")
        ):
            # A class weight multiplies a soft target, and a mean's sum of them divides the upstream
            # value, in float32 and before anything could bring the result back into range.
            names = [name for name in names if name != "weight"]
        if names and [*upstream] == ["loss"] and self.chance("weight too", 0.7):
            name = self.pick("stretched", names)
            weight_power = self.pick("weight power", range(LEAST, GREATEST_RESULT + 1))
            self.options[name] = self.times_power(name, self.options[name], weight_power)
        greatest = min(GREATEST, GREATEST_RESULT - weight_power)
        power = self.pick("upstream power", range(LEAST, greatest + 1))
        self.contexts.enter_context(loss_scale(2.0 ** (power + weight_power)))
        return {name: self.times_power(name, each, power) for name, each in upstream.items()}

    def learn_scales(self):
        for name in SCALES:
            if name in self.options and self.chance(f"learned {name}", 0.3):
                self.options[name] = learned(self.options[name], self.dtype, self.device)

    def head(self):
        """Views of the hidden states, the weight and the targets, and the head's own options."""
        if self.chance("bfloat16 after all", 0.4):  # the one type of our own GEMM
            self.dtype = torch.bfloat16
        tokens = self.shape(self.pick("most tokens", (60, 300), (4, 1)))
        classes = self.pick("classes", [self.size(600)])
        hidden = self.pick("hidden", (1, 7, 8, 16, 72))
        input, linear_weight, target = head(tokens, classes, self.dtype, self.device, hidden)
        if self.dtype.itemsize == 2:
            self.maybe_option("logits_dtype", (torch.float32, torch.float32, self.dtype))
        if self.options.get("logits_dtype") == torch.float32:
            spread = self.pick("deviation", (2, 8, 40)) * hidden**-0.5
            linear_weight = normal(linear_weight.shape, self.dtype, self.device, spread)
        self.maybe_option("chunk_size", (2, 8, 13))
        self.maybe_option("max_saved_bytes", (0, 2**40))
        self.maybe_option("low_memory", [True])
        if self.chance("bias", 0.5):
            self.options["linear_bias"] = linear_weight[:, 0].flip(0)
            unrounded = self.dtype.itemsize > 2 or self.options.get("logits_dtype") == torch.float32
            if unrounded and self.chance("far", 0.5):
                self.options["linear_bias"][self.random.randrange(classes)] = self.height()
        tensors = {"input": input, "linear_weight": linear_weight, "target": target}
        return [self.view(name, tensor) for name, tensor in tensors.items()]

    def check_head(self, check, tensors, upstream):
        head_alone = ["linear_weight", "linear_bias"]
        frozen = self.pick("frozen", ([], [], ["input"], ["linear_weight"], head_alone))
        with flashloss.configure(skip_ignored_tokens=self.chance("skip", 0.6)):
            for _ in range(self.pick("calls", (1, 2))):  # the second may be guessed from the first
                check(*tensors, upstream, frozen, **self.options)

    def check_linear_cross_entropy(self):
        input, linear_weight, target = tensors = self.head()
        self.language_model_options(target.shape, (0.3, -2.0))
        self.learn_scales()
        self.maybe_weight("weight", linear_weight.shape[:1], broadcasts=False)
        self.maybe_option("label_smoothing", (0.1, 1.0))
        self.maybe_option("return_stats", [True])
        upstream = self.upstream("cross_entropy", input, self.options | {"dim": -1})
        if len(upstream) > 1:
            outputs = [["loss"], ["logprob"], ["loss", "logprob", "lse"], [*upstream]]
            upstream = {name: upstream[name] for name in self.pick("outputs", outputs)}
            if "logprob" in upstream and self.chance("one upstream for logprob", 0.3):
                upstream["logprob"] = -0.375
        self.check_head(check_linear, tensors, self.stretch(upstream))

    def check_many_classes(self):
        """Our own GEMM's exponentials then serve smoothing and the entropy's gradient too."""
        self.dtype, classes = torch.bfloat16, self.pick("classes", range(8192, 8400))
        deviation, tokens = self.pick("deviation", (2, 8, 40)), self.pick("tokens", range(1, 70))
        tensors = random_head(tokens, classes, self.dtype, self.device, 24, deviation)
        self.language_model_options((tokens,), (0.3, -2.0))
        self.options.pop("softcap", None)
        self.learn_scales()
        self.options["label_smoothing"] = self.pick("label_smoothing", (0.0, 0.1, 1.0))
        self.maybe_option("chunk_size", (8, 13))
        self.maybe_option("return_stats", [True])
        upstream = self.upstream("cross_entropy", tensors[0], self.options | {"dim": -1})
        self.check_head(check_linear, tensors, self.stretch(upstream))

    def check_linear_token_loss(self):
        _, _, target = tensors = self.head()
        del self.options["reduction"]
        self.scaling_options((0.3, -2.0))
        self.learn_scales()
        outputs = self.pick("outputs", (["logprob"], ["logprob", "entropy"]))
        upstream = {name: normal(target.shape, self.dtype, self.device) for name in outputs}
        self.check_head(check_token_loss, tensors, self.stretch(upstream))

    def check_narrow_head(self):
        self.dtype = self.pick("16-bit dtype", DTYPES[:2])
        tokens, classes = self.pick("sizes", [(self.size(400), self.size(3000))])
        hidden = self.pick("hidden", [self.random.randint(1, 256)])
        deviation = self.pick("deviation", (2, 8, 40))
        input, linear_weight, _ = random_head(
            tokens, classes, self.dtype, "cuda", hidden, deviation
        )
        target = self.labels(input.new_empty(()).expand(tokens, classes), 1, "direct")
        tensors = self.view("input", input), self.view("linear_weight", linear_weight), target
        self.language_model_options(target.shape, (0.3, 2.0))
        self.options.pop("softcap", None)
        self.options["logits_dtype"] = torch.float32
        self.maybe_weight("weight", (classes,), broadcasts=False)
        if dtype := self.pick("bias", (None, self.dtype, torch.float32)):
            bias = self.options["linear_bias"] = normal((1, classes), dtype, "cuda")[0]
            self.make_special(bias[None], 1, bias, ("nan",))
        self.contexts.enter_context(narrow_heads())
        assert is_narrow(*tensors, **self.options)
        upstream = self.upstream("cross_entropy", input, self.options | {"dim": -1})
        self.check_head(check_linear, tensors, self.stretch(upstream))

    def picks(self, samples, classes):
        """An index and its upstream gradient, and the options of log-probabilities."""
        del self.options["reduction"]
        self.scaling_options((0.3, -2.0))
        picks = self.pick("picks", (None, 1, 2, 5))
        if picks in (None, 1):  # with more, a learned scale leaves our kernels for aten's
            self.learn_scales()
        index = picks_for(samples, classes, picks, self.device)
        upstream = normal(index.shape, self.dtype, self.device)
        upstream = 0.5 if self.chance("one upstream", 0.3) else upstream
        return self.view("index", index), self.stretch(upstream)

    def check_linear_log_probs(self):
        input, linear_weight, target = self.head()
        index, upstream = self.picks(target.shape, len(linear_weight))
        self.check_head(check_linear_log_probs, (input, linear_weight, index), upstream)

    def check_log_probs(self):
        classes = self.classes()
        samples = self.shape(max(3, USUAL_ELEMENTS // classes))
        dim = self.options["dim"] = self.pick("dim", range(len(samples) + 1))
        x = normal((*samples[:dim], classes, *samples[dim:]), self.dtype, self.device)
        check_log_probs(self.view("input", x), *self.picks(samples, classes), **self.options)

    def distillation_options(self, logits, dim):
        """Returns class indices, whether or not they are among the options."""
        samples = logits.select(dim, 0).shape
        self.options["beta"] = self.pick("beta", (0.0, 0.0, 1.0, 0.5, 0.01, 0.9))
        self.language_model_options(samples, (0.3, 2.0))
        self.options.pop("z_loss", None)
        self.maybe_option("teacher_logit_scale", (0.3, 2.0))
        self.maybe_option("teacher_softcap", (1.5, 30.0))
        self.maybe_option("return_stats", [True])
        if self.chance("mask", 0.4):
            self.options["mask"] = self.view("mask", torch.rand(samples, device=self.device) < 0.7)
        target = self.labels(logits, dim, "direct")
        if self.chance("hard labels", 0.4):
            self.options["target"] = target
            self.maybe_option("target_weight", (0.1, 3.0))
        return target

    def check_distillation_loss(self):
        classes = self.classes()
        samples = self.shape(max(3, USUAL_ELEMENTS // classes))
        dim = self.options["dim"] = self.pick("dim", range(len(samples) + 1))
        teacher = normal((*samples[:dim], classes, *samples[dim:]), self.dtype, self.device)
        target = self.distillation_options(teacher, dim)
        # A softcap lifts the student's -inf alone, and an infinite reverse KL has no gradient.
        is_lifted = "softcap" in self.options and "teacher_softcap" not in self.options
        never = ["masked"] if is_lifted and self.options["beta"] == 1 else []
        self.make_special(teacher, dim, target, ("nan", "garbage", *never))
        distance = self.pick("distance", (3.0, 0.3, 1e-3))
        x = teacher + normal(teacher.shape, self.dtype, self.device, distance)
        teacher = teacher.to(self.pick("teacher dtype", (self.dtype,) * 8 + DTYPES))
        tensors = {"input": x, "teacher": teacher}
        distilling.check(*(self.view(*each, False) for each in tensors.items()), **self.options)

    def check_linear_distillation_loss(self):
        input, linear_weight, target = self.head()
        self.options.pop("max_saved_bytes", None)
        self.options.pop("low_memory", None)
        classes, hidden = len(linear_weight), self.pick("teacher hidden", (1, 8, 23))
        *teacher, _ = head(tuple(target.shape), classes, self.dtype, self.device, hidden)
        self.distillation_options(input.new_empty(()).expand(*target.shape, classes), -1)

        def check(*arguments, **options):
            distilling.check_linear(*arguments[:4], frozen=arguments[-1], **options)

        self.check_head(check, (input, linear_weight, *teacher), None)

    def check_log_softmax(self):
        classes = self.classes()
        samples = self.shape(max(3, USUAL_ELEMENTS // classes))
        dim = self.pick("dim", range(len(samples) + 1))
        x = normal((*samples[:dim], classes, *samples[dim:]), self.dtype, self.device)
        self.make_special(x, dim, x, ("nan",))
        layout = self.pick("upstream layout", LAYOUTS)
        distilling.check_log_softmax(self.view("input", x, False), dim, layout)

    def check(self):
        with self.contexts:
            self.check_any_loss()

    def check_any_loss(self):
        own_check = {"linear_cross_entropy": 3, "linear_log_probs": 1, "log_probs": 1}
        own_check |= {"linear_token_loss": 1, "many_classes": has_own_gemm(self.device) / 2}
        own_check |= {"distillation_loss": 3, "linear_distillation_loss": 1}
        own_check["log_softmax"] = self.device == "cuda" and self.dtype != torch.float64
        own_check["narrow_head"] = 2 * (self.device == "cuda")
        shares = {"cross_entropy": 10, "nll_loss": 1.5} | dict.fromkeys(POINTWISE_LOSSES, 0.8)
        shares |= own_check
        loss = self.pick("loss", [*shares], [*shares.values()])
        if loss in own_check:
            return getattr(self, f"check_{loss}")()
        routes = routes_to(loss)
        route = self.pick("route", routes, (3, 2)[: len(routes)])
        x, target = (self.pointwise if loss in POINTWISE_LOSSES else self.over_classes)(loss, route)
        upstream = self.stretch(self.upstream(loss, x, self.options))
        layout = self.pick("upstream layout", LAYOUTS)
        guessing = can_guess(loss) and self.chance("one pass", 0.5)
        with one_pass(guessing):
            for _ in range(self.pick("calls", (1, CALLS_UNTIL_HIT)) if guessing else 1):
                result = run(loss, x, target, upstream, route, layout, **self.options)
        expected = getattr(reference, loss)(x, target, upstream, **self.options)
        assert_all_close(result, expected_by(route, loss, x, expected))
