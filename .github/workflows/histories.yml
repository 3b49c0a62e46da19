name: Unseeded histories

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  search:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.13-bookworm
      options: --init --shm-size 1g
    env:
      RELAY_TEST_UNSEEDED: "1"
      RELAY_TEST_HISTORIES: "5000"
    steps:
      - uses: actions/checkout@v4
      - run: pip install --requirement .ci/pins.txt --editable .
      - run: pytest tests/relay/model/test_histories.py --timeout 0 -k promises
