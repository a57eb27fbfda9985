/* Classifies the pictures of digits in pictures.h. */
#include <stdio.h>
#include <string.h>

#include "digits.h"
#include "pictures.h"

static __attribute__((aligned(16))) unsigned char arena[DIGITS_ARENA_BYTES];

int main(void)
{
    const DIGITS_OUTPUT_0_TYPE *scores = (const DIGITS_OUTPUT_0_TYPE *)(arena + DIGITS_OUTPUT_0_OFFSET);
    for (unsigned number = 0; number < sizeof pictures / sizeof *pictures; number++) {
        memcpy(arena + DIGITS_INPUT_0_OFFSET, pictures[number], DIGITS_INPUT_0_BYTES);
        digits_run(arena);
        int best = 0;
        for (int digit = 1; digit < DIGITS_OUTPUT_0_SIZE; digit++)
            if (scores[digit] > scores[best]) best = digit;
        printf("picture %u is a %d\n", number, best);
    }
    return 0;
}
