/* Runs a model on the arena in arena.bin, after a reset if there is a file named reset, and writes it back.
 * On the emulated board it prints the instructions and the bytes of stack that the run took. */
#include <stdio.h>

#include "model.h"

static __attribute__((aligned(16))) unsigned char arena[MODEL_ARENA_BYTES];

#ifdef __thumb2__
#define TIMER ((volatile uint32_t *)0x40000000)
enum { CONTROL, VALUE, RELOAD };
enum { INSTRUCTIONS_A_TICK = 40, WATCHED_WORDS = 16384, UNTOUCHED = 0x5AA5C33C };

static __attribute__((noinline)) void run(void)
{
    volatile uint32_t *top, *word;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (word = top - WATCHED_WORDS; word < top; word++) *word = UNTOUCHED;
    TIMER[RELOAD] = TIMER[VALUE] = UINT32_MAX;
    TIMER[CONTROL] = 1;
    uint32_t start = TIMER[VALUE];
    model_run(arena);
    uint32_t ticks = start - TIMER[VALUE];
    for (word = top - WATCHED_WORDS; word < top && *word == UNTOUCHED; word++) {}
    printf("%lu %lu\n", (unsigned long)ticks * INSTRUCTIONS_A_TICK, (unsigned long)(top - word) * 4);
}
#else
static void run(void)
{
    model_run(arena);
}
#endif

int main(void)
{
    FILE *file = fopen("arena.bin", "rb");
    if (!file || fread(arena, sizeof arena, 1, file) != 1 || fclose(file)) return 1;
    if ((file = fopen("reset", "rb")) && !fclose(file)) model_reset(arena);
    run();
    file = fopen("arena.bin", "wb");
    return !file || fwrite(arena, sizeof arena, 1, file) != 1 || fclose(file);
}
