/* hotrow's C interface. Strings are UTF-8. A model serves one call at a time; different models are independent. */
#ifndef HOTROW_H
#define HOTROW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

const char* hotrow_version(void);

/* Errors */

typedef enum {
  HOTROW_OK = 0,
  HOTROW_FAILED = 1,     /* a file, the network or the machine */
  HOTROW_BAD_REQUEST = 2 /* the arguments */
} hotrow_status;

/* About the last call on this thread that returned a status, and valid until the next. Empty if it succeeded. */
const char* hotrow_error_cause(void);
const char* hotrow_error_fix(void);

/* Loading */

typedef struct hotrow_model hotrow_model;

typedef enum { HOTROW_DEVICE_AUTO = 0, HOTROW_DEVICE_CPU = 1, HOTROW_DEVICE_CUDA = 2 } hotrow_device;

/* Zero is each field's default, which is that of the command line. */
typedef struct {
  size_t context; /* 0: the model's limit, or as much of it as fits */
  size_t threads;
  hotrow_device device;
  uint64_t vram_budget;      /* in bytes */
  double max_kl;             /* the quality budget to pack to */
  bool exact;                /* run the source weights, with nothing skipped */
  bool no_speculation;       /* decode one token in each pass, with no draft tokens */
  const char* chat_template; /* a Jinja file in place of the model's own */
  /* Gets the notices that the command line prints, such as that a model is being packed. The library prints nothing. */
  void (*on_note)(const char* line, void* user);
  void* user;
} hotrow_load_options;

/* `name` is what -m takes; it is downloaded and packed as needed. `options` may be NULL. */
hotrow_status hotrow_load(const char* name, const hotrow_load_options* options, hotrow_model** model);
/* The same, with a small model of the same vocabulary to draft tokens, as -md names it; or NULL for none. */
hotrow_status hotrow_load_with_drafter(const char* name, const char* draft_name, const hotrow_load_options* options,
                                       hotrow_model** model);
/* Takes NULL too. */
void hotrow_free(hotrow_model* model);

/* Which device and kernel run what, and why. Valid until the model is freed. */
const char* hotrow_report(const hotrow_model* model);

/* Sets `count` to the number of tokens, with any BOS, and writes as many as `capacity` allows. */
hotrow_status hotrow_tokenize(const hotrow_model* model, const char* text, int32_t* tokens, size_t capacity,
                              size_t* count);

/* Generating */

/* For temperature, top_k, top_p, min_p and repeat_penalty: the value in the model's files, or else hotrow's default. */
#define HOTROW_FROM_MODEL (-1)

typedef struct {
  size_t max_tokens; /* SIZE_MAX: until the text ends or the context is full */
  float temperature; /* 0 is greedy */
  int top_k;
  float top_p;
  float min_p;
  float repeat_penalty;
  int64_t seed;            /* -1: a new one for each call */
  const char* json_schema; /* if not NULL, the text is JSON that satisfies it */
  /* Gets the text as it comes, in whole characters. Returning false stops the answer. */
  bool (*on_text)(const char* text, size_t size, void* user);
  void* user;
} hotrow_options;

/* Those of the command line. Each sampling value is HOTROW_FROM_MODEL. */
hotrow_options hotrow_default_options(void);
/* The same, with the numbers that HOTROW_FROM_MODEL stands for in this model. */
hotrow_options hotrow_model_options(const hotrow_model* model);

typedef enum {
  HOTROW_STOP_END_OF_TEXT = 0,
  HOTROW_STOP_TOKEN_LIMIT = 1,
  HOTROW_STOP_CONTEXT_FULL = 2,
  HOTROW_STOP_CALLBACK = 3,
  HOTROW_STOP_STRING = 4 /* one of hotrow_set_stop_strings() */
} hotrow_stop;

/* The model keeps the strings until its next answer is complete. */
typedef struct {
  const char* text;
  size_t text_size;
  const char* reasoning; /* what a thinking model wrote before its answer to a chat */
  hotrow_stop stop;
  size_t prompt_tokens;
  size_t cached_tokens; /* the start of the prompt that was in the KV cache from the last call */
  size_t answer_tokens;
  size_t guessed_tokens;  /* draft tokens of speculative decoding */
  size_t accepted_tokens; /* of those */
} hotrow_answer;

typedef struct {
  const char* role; /* "system", "user" or "assistant" */
  const char* content;
} hotrow_message;

/* Continues `prompt`, in which control tokens are recognised. `options` and `answer` may be NULL. */
hotrow_status hotrow_generate(hotrow_model* model, const char* prompt, const hotrow_options* options,
                              hotrow_answer* answer);

/* Answers a conversation through the chat template. Text in a message never becomes a control token. If the last
   message is the assistant's, it is continued: the answer's text starts with it, and on_text gets only what is new. */
hotrow_status hotrow_chat(hotrow_model* model, const hotrow_message* messages, size_t count,
                          const hotrow_options* options, hotrow_answer* answer);

/* From now on, an answer ends before the first of these strings in its text. They are copied; a count of 0 clears them.
 */
hotrow_status hotrow_set_stop_strings(hotrow_model* model, const char* const* stops, size_t count);

/* Log-probabilities, as the model gives them: before penalties, the schema and the temperature */

typedef struct {
  int32_t token;
  float logprob;
  const char* bytes; /* the token's: perhaps part of a character, and not ended by a zero */
  size_t size;
} hotrow_logprob;

typedef struct {
  hotrow_logprob sampled;
  const hotrow_logprob* top; /* the likeliest first */
  size_t top_count;
} hotrow_token_logprobs;

/* From now on, answers keep each token's log-probability and those of the `top` likeliest, up to 20. -1 turns that off.
 */
hotrow_status hotrow_set_logprobs(hotrow_model* model, int top);

/* Those of the last answer, without the tokens of a stop string. Valid until the next answer is complete. */
hotrow_status hotrow_logprobs(const hotrow_model* model, const hotrow_token_logprobs** positions, size_t* count);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
