/* Runs an exported model on a stream of requests: `main THREADS`, where 0 means net_run.

   A request is 'r' to reset, or 'x' and each input's bytes. The reply to 'x' is the status as a byte, and each
   output's bytes. The build defines INPUTS, SIZES (of the inputs, then the outputs) and ARRAYS. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"

struct call { void (*work)(void *, int); void *job; int i; };

static void *start(void *given) {
    struct call *call = given;
    call->work(call->job, call->i);
    return NULL;
}

static void parallel(void *context, int count, void (*work)(void *, int), void *job) {
    pthread_t threads[NET_MAX_THREADS];
    struct call calls[NET_MAX_THREADS];
    if (count > *(int *)context) abort();
    for (int i = 0; i < count; i++) {
        calls[i] = (struct call){work, job, i};
        if (pthread_create(&threads[i], NULL, start, &calls[i])) abort();
    }
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    fputc('.', stderr);
}

/* Junk that ends where an unreadable page starts. */
static void *guarded(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char *memory = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory + page, room, PROT_READ | PROT_WRITE)) abort();
    return memset(memory + page + room - size, 0xA5, size);
}

int main(int count, char **words) {
    int threads = count > 1 ? atoi(words[1]) : 0, request;
    size_t sizes[] = {SIZES}, arrays = sizeof sizes / sizeof *sizes;
    void *a[sizeof sizes / sizeof *sizes], *workspace = guarded(NET_THREADS_WORKSPACE_BYTES(threads));
    for (size_t i = 0; i < arrays; i++) a[i] = guarded(sizes[i]);
    while ((request = getchar()) != EOF) {
        if (request == 'r') {
            net_reset(workspace);
            continue;
        }
        for (int i = 0; i < INPUTS; i++)
            if (fread(a[i], 1, sizes[i], stdin) != sizes[i]) return 1;
        putchar(threads ? net_run_threads(ARRAYS, workspace, threads, parallel, &threads) : net_run(ARRAYS, workspace));
        for (size_t i = INPUTS; i < arrays; i++) fwrite(a[i], 1, sizes[i], stdout);
    }
    return 0;
}
