/* Runs a compiled model on two threads: `model WEIGHTS ARGUMENT...`.
   An argument is a size, or the absolute path of a file that holds an input or takes an output.
   The functions named Py stand in for those that generated code calls below its entry. */

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void run_model(int64_t *workspace, void *weights, int64_t *arguments);
void serve(int64_t *pool, int64_t thread);

static int64_t workspace[4096], arguments[256];
static _Alignas(128) int64_t pool[4 * MAILBOX];
static sem_t lock;

int PyGILState_Ensure(void) { return 0; }
void PyGILState_Release(int state) {}
void Py_DecRef(void *object) {}
int PyErr_CheckSignals(void) { return 0; }
int PyThread_acquire_lock(sem_t *held, int wait) { return !sem_wait(held); }
void PyThread_release_lock(sem_t *held) { sem_post(held); }

/* The one callback grows a region. */
void *PyObject_CallNoArgs(void *callback) {
    int64_t *region = workspace + WORD_REGIONS + 2 * workspace[WORD_FIRST];
    int64_t size = (workspace[WORD_SECOND] / 4096 + 1) * 4096;
    region[0] = (int64_t)memcpy(aligned_alloc(4096, size), (void *)region[0], region[1]);
    region[1] = size;
    return region;
}

static void *mapped(const char *path) {
    int file = open(path, O_RDWR);
    return mmap(0, lseek(file, 0, SEEK_END) + 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static void *help(void *unused) {
    serve(pool, 1);
    return 0;
}

int main(int count, char **words) {
    pthread_t helper;
    sem_init(&lock, 0, 0);
    pool[MAILBOX + MAIL_LOCK] = (int64_t)&lock;
    pool[MAIL_STARTED] = 1;
    workspace[WORD_POOL] = (int64_t)pool;
    pthread_create(&helper, 0, help, 0);
    for (int word = 2; word < count; word++)
        arguments[word - 2] = words[word][0] == '/' ? (int64_t)mapped(words[word]) : atoll(words[word]);
    run_model(workspace, mapped(words[1]), arguments);
    return workspace[WORD_STATUS];
}
