/* Makes the calls that the file "calls" lists, and writes what they give to "results". See exported.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void *read_bytes(FILE *file, int64_t size) {
  void *data = malloc(size ? size : 1);
  if (size && fread(data, size, 1, file) != 1) exit(1);
  return data;
}

static void write_tensor(FILE *file, model_tensor tensor, int64_t item_bytes) {
  int64_t header[] = {tensor.rank, item_bytes};
  for (int axis = 0; axis < tensor.rank; axis++) header[1] *= tensor.shape[axis];
  fwrite(header, 8, 2, file);
  fwrite(tensor.shape, 8, tensor.rank, file);
  fwrite(tensor.data, 1, header[1], file);
}

int main(int count, char **arguments) {
  const int item_bytes[] = {ITEM_BYTES 0};
  const char *error;
  model *handle = model_open(arguments[1], atoi(arguments[2]), &error);
  if (!handle) return puts(error), 2;
  FILE *calls = fopen("calls", "rb"), *results = fopen("results", "wb");
  for (int64_t is_reset, header[2]; fread(&is_reset, 8, 1, calls);) {
    model_tensor inputs[MODEL_INPUT_COUNT + 1], outputs[MODEL_OUTPUT_COUNT + 1];
    if (is_reset) {
      model_reset(handle);
      continue;
    }
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) {
      if (fread(header, 8, 2, calls) != 2) return 1;
      inputs[i].rank = header[0];
      inputs[i].shape = read_bytes(calls, 8 * header[0]);
      inputs[i].data = read_bytes(calls, header[1]);
    }
    error = model_run(handle, inputs, outputs);
    int64_t length = error ? strlen(error) : 0;
    fwrite(&length, 8, 1, results);
    if (error) fputs(error, results);
    for (int i = 0; !error && i < MODEL_OUTPUT_COUNT; i++) write_tensor(results, outputs[i], item_bytes[i]);
    for (int i = 0; i < MODEL_INPUT_COUNT; i++) free(inputs[i].data), free((void *)inputs[i].shape);
  }
  fclose(calls), fclose(results);
  model_close(handle);
  return 0;
}
