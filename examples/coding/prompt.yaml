# Settings for mini-swe-agent. The task comes last, so that all episodes share what is before it.
agent:
  instance_template: |
    Mend the bug with the bash tool. Then finish by running `echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT`.

    {{ task }}
