/* Starts a Cortex-M4. The C library reaches the console and files by semihosting. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)

extern char data_source[], data_start[], data_end[], bss_start[], bss_end[], stack_top[];
void initialise_monitor_handles(void);
int main(void);

void reset(void)
{
    COPROCESSOR_ACCESS |= 0xFu << 20; /* Turns the floating-point unit on. */
    __asm__ volatile("dsb\n isb");
    memcpy(data_start, data_source, (size_t)(data_end - data_start));
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    initialise_monitor_handles();
    int status = main();
    fflush(NULL);
    _exit(status);
}

static void fault(void)
{
    _exit(3);
}

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
