#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "launch_table.h"

namespace pynorm::cuda {

LaunchTable launch_table;

void set_launch_choice(const std::string& name, int value) {
  for (LaunchChoice* choice : launch_table.choices) {
    if (name != choice->name) continue;
    if (!std::count(choice->values.begin(), choice->values.end(), value)) {
      throw std::invalid_argument("the launch table lists no " + name + " of " +
                                  std::to_string(value));
    }
    choice->value = value;
    return;
  }
  throw std::invalid_argument("the launch table has no choice named " + name);
}

void read_launch_environment() {
  const char* const variable = std::getenv("PYNORM_DEPENDENT_LAUNCH");
  const std::string setting = variable ? variable : "";
  if (setting.empty()) return;
  if (setting != "0" && setting != "1") {
    throw std::invalid_argument("PYNORM_DEPENDENT_LAUNCH is '" + setting + "', but must be 0 or 1");
  }
  launch_table.dependent_launch.value = setting == "1";
}

}  // namespace pynorm::cuda
