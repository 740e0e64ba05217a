// A recipe is the list of CPU calls that a Python stand-in made for one call. device/recipes.py says when it may serve.
#pragma once

#include "plan.h"
#include "steps.h"

namespace npusim {

class Recipe {
 public:
  // Runs the plan's stand-in on the arguments on top of the stack. Null if what it did cannot be done again.
  static std::shared_ptr<const Recipe> record(const Plan& plan, c10::Stack& stack);

  // Does it again. If the stand-in would have gone another way, returns false, with nothing changed.
  bool follow(const Plan& plan, c10::Stack& stack) const;

 private:
  class Recorder;

  // Tensors are numbered: the call's own first, then constants and results as they appear.
  struct Step {
    std::optional<c10::OperatorHandle> op;  // none where Python read its one argument's bytes
    Form arguments, results;                // results that are not tensors must come out the same
    std::vector<Geometry> geometries;       // and so must these, one for each hole of the results
    std::string bytes;
    std::vector<int> last_used;
  };

  bool take(const Step& step, std::vector<at::Tensor>& tensors, c10::Stack& stack) const;

  std::vector<at::Tensor> constants_;  // undefined at the other numbers
  std::vector<Step> steps_;
  size_t first_write_ = SIZE_MAX;  // the step that first changes an argument, from which there is no way back
  Form results_;
};

// Runs a stand-in that may be repeated, or its recipe for calls of this metadata.
void run_repeatable(const Plan& plan, c10::Stack& stack);

// The call that this thread is in did something that no recipe holds.
void spoil_recipe();

}  // namespace npusim
