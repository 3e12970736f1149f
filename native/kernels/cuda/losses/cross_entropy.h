// The kernels of cross entropy, among which cuda/losses/cross_entropy.cu chooses.
#pragma once

#include "core/losses/cross_entropy_call.h"
#include "core/rows/kernel_choice.h"
#include "cuda/base/launch.h"

namespace flashloss::cuda {

using core::CrossEntropyCall;
using core::RowCut;
using core::TeamShape;

// Each does all that the call asks.
void launch_tiles(const Launch& launch, const CrossEntropyCall& call, int held_classes);
void launch_whole_rows(const Launch& launch, const CrossEntropyCall& call, TeamShape team);

// The same, with the bits of launch_whole_rows, for a call that can_hold_rows(): every row is
// aligned, and the scores are the logits.
bool can_hold_rows(const CrossEntropyCall& call);
void launch_held_rows(const Launch& launch, const CrossEntropyCall& call, TeamShape team);

// Writes call.written, and each slice's summary into call.summaries. Returns false if the device
// cannot hold such a cluster.
bool launch_on_chip(const Launch& launch, const CrossEntropyCall& call, RowCut cut,
                    int class_bytes);

// The three steps apart: a summary of each slice into call.summaries; the outputs from
// call.known_summaries; and the gradients from those, once they are merged into one part. Only
// these kernels take a learned scale or temperature.
void launch_summarize_slices(const Launch& launch, const CrossEntropyCall& call, RowCut cut);
void launch_finish_rows(const Launch& launch, const CrossEntropyCall& call);
void launch_gradient_slices(const Launch& launch, const CrossEntropyCall& call, RowCut cut);
void launch_target_gradient(const Launch& launch, const CrossEntropyCall& call, RowCut cut);
void launch_scaling_gradients(const Launch& launch, const CrossEntropyCall& call, RowCut cut);

}  // namespace flashloss::cuda
