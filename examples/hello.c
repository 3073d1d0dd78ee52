/* Each rank greets the next one in a ring, and tags the greeting with its own rank.
 *
 *   warpline run -n 4 hello
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <warpline/warpline.h>

#define GREETING "hello from rank %d"

static void check(wpl_status status) {
  if (status < 0) {
    fprintf(stderr, "hello: %s\n", wpl_last_error());
    exit(EXIT_FAILURE);
  }
}

int main(void) {
  wpl_comm* comm = NULL;
  check(wpl_comm_create(NULL, NULL, &comm));
  const int rank = wpl_comm_rank(comm);
  const int size = wpl_comm_size(comm);
  const int next = (rank + 1) % size;
  const int previous = (rank + size - 1) % size;

  /* With the receive posted first, the ring cannot deadlock however long the messages are. */
  char heard[64] = "";
  wpl_request* receive = NULL;
  check(wpl_irecv(comm, heard, sizeof heard - 1, previous, WPL_ANY_TAG, NULL, &receive));

  char greeting[64];
  snprintf(greeting, sizeof greeting, GREETING, rank);
  check(wpl_send(comm, greeting, strlen(greeting), next, (uint64_t)rank, NULL));

  wpl_completion completion;
  check(wpl_wait(&receive, WPL_DEFAULT_TIMEOUT, &completion));
  printf("rank %d heard \"%s\" by %s\n", rank, heard, completion.path);
  wpl_comm_destroy(comm);

  char expected[64];
  snprintf(expected, sizeof expected, GREETING, previous);
  const int correct = strcmp(heard, expected) == 0 && completion.tag == (uint64_t)previous;
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}
