#!/bin/sh
# Logistic regression on bags of words, with nothing but curl and jq.
# Start `paramserver serve`, then run: sh examples/logistic_regression.sh [URL]
set -eu
tables=${1:-http://127.0.0.1:8000}/v1/tables

post() { curl --silent --show-error --fail-with-body --json @- "$tables$1"; }

# Made-up messages, as the ids of their words. Words 1 to 3 mean spam, and 0 is the bias.
data='{
  "words": [[0, 1, 7], [0, 2, 8], [0, 3, 1], [0, 2, 9, 3], [0, 4, 7], [0, 5, 8], [0, 6, 4], [0, 9, 5]],
  "spam": [1, 1, 1, 1, 0, 0, 0, 0]
}'
# The server adds up each bag's weights, which gives its logit.
as_bags='{ids: add, offsets: [0, foreach .[] as $bag (0; . + ($bag | length))]}'
chances='[.values[][0] | 1 / (1 + (-. | exp))]'

echo '{"name": "spam", "kind": "sparse", "dim": 1, "optimizer": {"type": "adagrad", "lr": 1},
       "initializer": {"type": "constant", "value": 0}}' | post "" >/dev/null

bags=$(echo "$data" | jq ".words | $as_bags")
for step in $(seq 20); do
    echo "$bags" | post /spam/pull_sparse |
        jq --argjson bags "$bags" --argjson data "$data" \
            "\$bags + {grads: [[$chances, \$data.spam] | transpose[] | [.[0] - .[1]]]}" |
        post /spam/push_sparse >/dev/null
done

echo "After $step steps, the chance of spam for the new messages [1, 2] and [4, 5]:"
echo '[[0, 1, 2], [0, 4, 5]]' | jq "$as_bags" | post /spam/pull_sparse | jq -c "$chances"
