"""Three small functions in LLVM's own language, for what the kernel language cannot say about x86."""

# LLVM has no intrinsic for cpuid, and llvmlite can assemble only for the host's architecture. So this function starts
# with the instruction's two bytes. Its calling convention passes the eighth argument in ecx and the twelfth in eax.
CPUID = r"""
define internal preserve_nonecc void @cpuid(ptr %registers, i64, i64, i64, i64, i64, i64, i32, i64, i64, i64, i32)
    nounwind noinline prologue [2 x i8] c"\0F\A2" {
  %all = call {i32, i32, i32, i32} asm sideeffect "", "={ax},={bx},={cx},={dx}"()
  store {i32, i32, i32, i32} %all, ptr %registers
  ret void
}"""
SAVED_STATE = """
declare i64 @llvm.x86.xgetbv(i32)
define internal i64 @saved_state() nounwind "target-features"="+xsave" {
  %state = call i64 @llvm.x86.xgetbv(i32 0)
  ret i64 %state
}"""

# Windows grows a stack one page at a time, so a function with a large frame first calls this, with the frame's size in
# rax. MinGW and Microsoft's tools each have such a function, but under different names.
PROBE_STACK = """
declare ptr @llvm.stacksave.p0()
define internal preserve_mostcc void @probe_stack() nounwind noinline {
entry:
  %size = call i64 asm sideeffect "", "={ax}"()
  %top = call ptr @llvm.stacksave.p0()
  br label %touch
touch:
  %depth = phi i64 [0, %entry], [%deeper, %touch]
  %deeper = add i64 %depth, 4096
  %offset = sub i64 0, %deeper
  %page = getelementptr i8, ptr %top, i64 %offset
  %byte = load volatile i8, ptr %page
  %more = icmp ult i64 %deeper, %size
  br i1 %more, label %touch, label %done
done:
  ret void
}"""
