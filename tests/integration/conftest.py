import pytest

# These need real processes, and have yet to be marked or moved to tests/faults.
FOLDERS = {"operations", "sandbox"}
TESTS = {
    "test_a_process_in_another_folder_is_refused",
    "test_a_cancel_reaches_the_activity_over_the_channel_alone",
    "test_a_killed_worker_is_replaced_and_its_finished_tool_does_not_rerun",
    "test_an_agents_failures",
    "test_an_own_workflows_failures",
    "test_a_parent_waits_through_a_crash_while_its_readers_watch_the_child",
    "test_background_work_outlives_continue_as_new_a_suspension_and_a_crash",
    "test_tools_and_children_run_on_the_task_queue_that_they_name",
    "test_a_run_crosses_generations_and_a_crash_as_one_run",
    "test_a_burst_starts_one_run_and_later_news_joins_it_through_a_crash",
    "test_a_timer_that_is_set_just_after_a_dismissal_is_kept",
    "test_one_acquisition_serves_parallel_calls_a_crash_and_a_suspension",
    "test_a_crash_while_acquiring_is_repeated_under_the_same_key",
    "test_deleting_a_suspended_session_releases_by_the_handle",
    "test_steers_from_everywhere_survive_a_crash_and_enter_the_prompt_once",
    "test_a_stop_halts_tools_and_children_and_sums_up_through_a_crash",
    "test_a_process_with_no_temporal_client_can_close_a_suspended_run",
    "test_a_queue_holds_no_activity_and_moves_on_behind_a_terminated_run",
    "test_waits_that_began_as_activities_carry_on_after_an_upgrade",
    "test_a_kill_on_either_side_of_a_save",
    "test_a_kill_among_parallel_nodes_of_a_subgraph_redoes_only_the_unfinished",
    "test_a_worker_that_has_lost_temporal_gives_way_to_the_retry",
    "test_two_interrupts_in_one_node_survive_every_process_restarting",
    "test_stop_keeps_what_was_shown_for_the_next_turn",
    "test_a_retry_carries_on_from_the_finished_tasks",
    "test_pending_approvals_outlive_a_wiped_relay_and_every_process",
    "test_a_lost_turn_is_reported",
    "test_turns_go_on_through_an_outage_and_are_saved_after_it",
    "test_replacing_the_ledger_stops_those_with_the_old_one",
    "test_one_of_each_is_killed_mid_stream",
    "test_a_message_outlasts_the_retention_while_the_worker_is_frozen",
    "test_agent_protocols_spelling_and_its_refusals",
    "test_waiting_clients_get_their_answer_through_crashes",
    "test_a_run_ends_when_its_workflow_runs_no_more_code",
    "test_a_workflow_cancelled_before_it_runs_still_ends_its_run",
    "test_a_stop_cancels_a_block_that_ignores_the_signal",
    "test_a_piped_approval_request_suspends_the_run",
}


@pytest.fixture
def stack_defaults(request, stack_defaults):
    is_listed = request.path.parent.name in FOLDERS or request.node.originalname in TESTS
    return {} if is_listed else stack_defaults
