/* Classifies two series as falling or rising, with the model that build.py exports. */
#include <stdio.h>

#include "model.h"

int main(int count, char **arguments) {
  const char *error;
  model *handle = model_open(count > 1 ? arguments[1] : "model.weights", 0, &error);
  if (!handle) {
    fprintf(stderr, "%s\n", error);
    return 1;
  }

  MODEL_INPUT_SERIES_TYPE series[2][4] = {{1, 2, 3, 4}, {9, 5, 4, 0}};
  const int64_t shape[] = {2, 4};
  model_tensor inputs[MODEL_INPUT_COUNT], outputs[MODEL_OUTPUT_COUNT];
  inputs[MODEL_INPUT_SERIES] = (model_tensor){series, shape, 2};

  if ((error = model_run(handle, inputs, outputs))) {
    fprintf(stderr, "%s\n", error);
  } else {
    const float *chances = outputs[MODEL_OUTPUT_CHANCES].data;
    for (int row = 0; row < 2; row++) {
      const float *x = series[row];
      printf("%g %g %g %g is %s\n", x[0], x[1], x[2], x[3], chances[2 * row + 1] > 0.5 ? "rising" : "falling");
    }
  }
  int failed = error != NULL;
  model_close(handle);
  return failed;
}
