// The derivatives that come from a loss's formula.
#pragma once

#include "autograd/loss.h"

namespace flashloss::autograd {

Tensors run_formula(const Loss& loss);

// What Loss::backward() gives, by differentiating the formula. With gradients on, the results can
// be differentiated again.
Tensors gradients_by_formula(Loss& loss, const Step& step, const Tensors& upstream);

// The same from the kernels, under a node that takes the second derivatives a part at a time.
Tensors differentiable_gradients(const Loss& loss, const Step& step, const Tensors& upstream);

}  // namespace flashloss::autograd
