// Made from kernel.h by `make ptx`. Do not edit it.
R"ptx(
.version 7.0
.target sm_70
.address_size 64

	// .globl	kvflow_copy_tiles
.global .align 4 .u32 _ZN38_INTERNAL_00000000_8_kernel_h_9cc995596kvflow4cuda12kWarpThreadsE = 32;
.global .align 4 .u32 _ZN38_INTERNAL_00000000_8_kernel_h_9cc995596kvflow4cuda13kBlockThreadsE = 1024;

.visible .entry kvflow_copy_tiles(
	.param .u64 kvflow_copy_tiles_param_0,
	.param .u32 kvflow_copy_tiles_param_1
)
.maxntid 1024, 1, 1
.minnctapersm 1
{
	.reg .pred 	%p<35>;
	.reg .b16 	%rs<38>;
	.reg .b32 	%r<155>;
	.reg .b64 	%rd<246>;


	ld.param.u64 	%rd74, [kvflow_copy_tiles_param_0];
	ld.param.u32 	%r41, [kvflow_copy_tiles_param_1];
	mov.u32 	%r42, %ctaid.x;
	shl.b32 	%r43, %r42, 10;
	mov.u32 	%r44, %tid.x;
	add.s32 	%r45, %r43, %r44;
	shr.u32 	%r143, %r45, 5;
	setp.ge.u32 	%p1, %r143, %r41;
	@%p1 bra 	$L__BB0_52;

	cvta.to.global.u64 	%rd76, %rd74;

$L__BB0_2:
	mul.wide.u32 	%rd77, %r143, 40;
	add.s64 	%rd78, %rd76, %rd77;
	ld.global.v2.u32 	{%r46, %r47}, [%rd78+32];
	ld.global.u64 	%rd5, [%rd78+8];
	ld.global.u64 	%rd6, [%rd78];
	or.b64  	%rd79, %rd5, %rd6;
	ld.global.u64 	%rd7, [%rd78+16];
	or.b64  	%rd80, %rd79, %rd7;
	ld.global.u64 	%rd8, [%rd78+24];
	or.b64  	%rd81, %rd80, %rd8;
	cvt.u64.u32 	%rd82, %r46;
	or.b64  	%rd9, %rd81, %rd82;
	and.b64  	%rd83, %rd9, 15;
	setp.eq.s64 	%p2, %rd83, 0;
	@%p2 bra 	$L__BB0_35;

	and.b64  	%rd84, %rd9, 3;
	setp.eq.s64 	%p3, %rd84, 0;
	@%p3 bra 	$L__BB0_19;

	mul.lo.s32 	%r5, %r47, %r46;
	and.b32  	%r144, %r44, 31;
	setp.ge.u32 	%p4, %r144, %r5;
	@%p4 bra 	$L__BB0_51;

$L__BB0_5:
	setp.ge.u32 	%p5, %r144, %r5;
	@%p5 bra 	$L__BB0_10;

	div.u32 	%r52, %r144, %r46;
	mul.lo.s32 	%r53, %r52, %r46;
	sub.s32 	%r54, %r144, %r53;
	cvt.u64.u32 	%rd86, %r52;
	mul.lo.s64 	%rd87, %rd7, %rd86;
	add.s64 	%rd88, %rd87, %rd6;
	cvt.u64.u32 	%rd89, %r54;
	add.s64 	%rd245, %rd88, %rd89;
	mul.lo.s64 	%rd90, %rd8, %rd86;
	add.s64 	%rd91, %rd90, %rd5;
	add.s64 	%rd85, %rd91, %rd89;
	// begin inline asm
	ld.global.cs.u8 %r51, [%rd85];
	// end inline asm
	cvt.u16.u32 	%rs37, %r51;
	add.s32 	%r8, %r144, 32;
	setp.ge.u32 	%p6, %r8, %r5;
	@%p6 bra 	$L__BB0_10;

	div.u32 	%r56, %r8, %r46;
	mul.lo.s32 	%r57, %r56, %r46;
	sub.s32 	%r58, %r8, %r57;
	cvt.u64.u32 	%rd93, %r56;
	mul.lo.s64 	%rd94, %rd7, %rd93;
	add.s64 	%rd95, %rd94, %rd6;
	cvt.u64.u32 	%rd96, %r58;
	add.s64 	%rd244, %rd95, %rd96;
	mul.lo.s64 	%rd97, %rd8, %rd93;
	add.s64 	%rd98, %rd97, %rd5;
	add.s64 	%rd92, %rd98, %rd96;
	// begin inline asm
	ld.global.cs.u8 %r55, [%rd92];
	// end inline asm
	cvt.u16.u32 	%rs36, %r55;
	add.s32 	%r9, %r144, 64;
	setp.ge.u32 	%p7, %r9, %r5;
	@%p7 bra 	$L__BB0_10;

	div.u32 	%r60, %r9, %r46;
	mul.lo.s32 	%r61, %r60, %r46;
	sub.s32 	%r62, %r9, %r61;
	cvt.u64.u32 	%rd100, %r60;
	mul.lo.s64 	%rd101, %rd7, %rd100;
	add.s64 	%rd102, %rd101, %rd6;
	cvt.u64.u32 	%rd103, %r62;
	add.s64 	%rd243, %rd102, %rd103;
	mul.lo.s64 	%rd104, %rd8, %rd100;
	add.s64 	%rd105, %rd104, %rd5;
	add.s64 	%rd99, %rd105, %rd103;
	// begin inline asm
	ld.global.cs.u8 %r59, [%rd99];
	// end inline asm
	cvt.u16.u32 	%rs35, %r59;
	add.s32 	%r10, %r144, 96;
	setp.ge.u32 	%p8, %r10, %r5;
	@%p8 bra 	$L__BB0_10;

	div.u32 	%r64, %r10, %r46;
	mul.lo.s32 	%r65, %r64, %r46;
	sub.s32 	%r66, %r10, %r65;
	cvt.u64.u32 	%rd107, %r64;
	mul.lo.s64 	%rd108, %rd7, %rd107;
	add.s64 	%rd109, %rd108, %rd6;
	cvt.u64.u32 	%rd110, %r66;
	add.s64 	%rd242, %rd109, %rd110;
	mul.lo.s64 	%rd111, %rd8, %rd107;
	add.s64 	%rd112, %rd111, %rd5;
	add.s64 	%rd106, %rd112, %rd110;
	// begin inline asm
	ld.global.cs.u8 %r63, [%rd106];
	// end inline asm
	cvt.u16.u32 	%rs34, %r63;

$L__BB0_10:
	@%p5 bra 	$L__BB0_12;

	cvt.u32.u16 	%r68, %rs37;
	and.b32  	%r67, %r68, 255;
	// begin inline asm
	st.global.cs.u8 [%rd245], %r67;
	// end inline asm

$L__BB0_12:
	add.s32 	%r69, %r144, 32;
	setp.ge.u32 	%p10, %r69, %r5;
	@%p10 bra 	$L__BB0_14;

	cvt.u32.u16 	%r71, %rs36;
	and.b32  	%r70, %r71, 255;
	// begin inline asm
	st.global.cs.u8 [%rd244], %r70;
	// end inline asm

$L__BB0_14:
	add.s32 	%r72, %r144, 64;
	setp.ge.u32 	%p11, %r72, %r5;
	@%p11 bra 	$L__BB0_16;

	cvt.u32.u16 	%r74, %rs35;
	and.b32  	%r73, %r74, 255;
	// begin inline asm
	st.global.cs.u8 [%rd243], %r73;
	// end inline asm

$L__BB0_16:
	add.s32 	%r75, %r144, 96;
	setp.ge.u32 	%p12, %r75, %r5;
	@%p12 bra 	$L__BB0_18;

	cvt.u32.u16 	%r77, %rs34;
	and.b32  	%r76, %r77, 255;
	// begin inline asm
	st.global.cs.u8 [%rd242], %r76;
	// end inline asm

$L__BB0_18:
	add.s32 	%r144, %r144, 128;
	setp.lt.u32 	%p13, %r144, %r5;
	@%p13 bra 	$L__BB0_5;
	bra.uni 	$L__BB0_51;

$L__BB0_35:
	shr.u32 	%r32, %r46, 4;
	mul.lo.s32 	%r33, %r32, %r47;
	and.b32  	%r154, %r44, 31;
	setp.ge.u32 	%p24, %r154, %r33;
	@%p24 bra 	$L__BB0_51;


$L__BB0_37:
	setp.ge.u32 	%p25, %r154, %r33;
	@%p25 bra 	$L__BB0_42;

	shr.u32 	%r135, %r46, 4;
	div.u32 	%r112, %r154, %r135;
	mul.lo.s32 	%r113, %r112, %r135;
	sub.s32 	%r114, %r154, %r113;
	shl.b32 	%r115, %r114, 4;
	cvt.u64.u32 	%rd153, %r112;
	mul.lo.s64 	%rd154, %rd7, %rd153;
	add.s64 	%rd155, %rd154, %rd6;
	cvt.u64.u32 	%rd156, %r115;
	add.s64 	%rd245, %rd155, %rd156;
	mul.lo.s64 	%rd157, %rd8, %rd153;
	add.s64 	%rd158, %rd157, %rd5;
	add.s64 	%rd152, %rd158, %rd156;
	// begin inline asm
	ld.global.cs.v2.u64 {%rd237,%rd236}, [%rd152];
	// end inline asm
	add.s32 	%r36, %r154, 32;
	setp.ge.u32 	%p26, %r36, %r33;
	@%p26 bra 	$L__BB0_42;

	shr.u32 	%r136, %r46, 4;
	div.u32 	%r116, %r36, %r136;
	mul.lo.s32 	%r117, %r116, %r136;
	sub.s32 	%r118, %r36, %r117;
	shl.b32 	%r119, %r118, 4;
	cvt.u64.u32 	%rd162, %r116;
	mul.lo.s64 	%rd163, %rd7, %rd162;
	add.s64 	%rd164, %rd163, %rd6;
	cvt.u64.u32 	%rd165, %r119;
	add.s64 	%rd244, %rd164, %rd165;
	mul.lo.s64 	%rd166, %rd8, %rd162;
	add.s64 	%rd167, %rd166, %rd5;
	add.s64 	%rd161, %rd167, %rd165;
	// begin inline asm
	ld.global.cs.v2.u64 {%rd235,%rd234}, [%rd161];
	// end inline asm
	add.s32 	%r37, %r154, 64;
	setp.ge.u32 	%p27, %r37, %r33;
	@%p27 bra 	$L__BB0_42;

	shr.u32 	%r137, %r46, 4;
	div.u32 	%r120, %r37, %r137;
	mul.lo.s32 	%r121, %r120, %r137;
	sub.s32 	%r122, %r37, %r121;
	shl.b32 	%r123, %r122, 4;
	cvt.u64.u32 	%rd171, %r120;
	mul.lo.s64 	%rd172, %rd7, %rd171;
	add.s64 	%rd173, %rd172, %rd6;
	cvt.u64.u32 	%rd174, %r123;
	add.s64 	%rd243, %rd173, %rd174;
	mul.lo.s64 	%rd175, %rd8, %rd171;
	add.s64 	%rd176, %rd175, %rd5;
	add.s64 	%rd170, %rd176, %rd174;
	// begin inline asm
	ld.global.cs.v2.u64 {%rd233,%rd232}, [%rd170];
	// end inline asm
	add.s32 	%r38, %r154, 96;
	setp.ge.u32 	%p28, %r38, %r33;
	@%p28 bra 	$L__BB0_42;

	shr.u32 	%r138, %r46, 4;
	div.u32 	%r124, %r38, %r138;
	mul.lo.s32 	%r125, %r124, %r138;
	sub.s32 	%r126, %r38, %r125;
	shl.b32 	%r127, %r126, 4;
	cvt.u64.u32 	%rd180, %r124;
	mul.lo.s64 	%rd181, %rd7, %rd180;
	add.s64 	%rd182, %rd181, %rd6;
	cvt.u64.u32 	%rd183, %r127;
	add.s64 	%rd242, %rd182, %rd183;
	mul.lo.s64 	%rd184, %rd8, %rd180;
	add.s64 	%rd185, %rd184, %rd5;
	add.s64 	%rd179, %rd185, %rd183;
	// begin inline asm
	ld.global.cs.v2.u64 {%rd231,%rd230}, [%rd179];
	// end inline asm

$L__BB0_42:
	@%p25 bra 	$L__BB0_44;

	// begin inline asm
	st.global.cs.v2.u64 [%rd245], {%rd237,%rd236};
	// end inline asm

$L__BB0_44:
	add.s32 	%r128, %r154, 32;
	setp.ge.u32 	%p30, %r128, %r33;
	@%p30 bra 	$L__BB0_46;

	// begin inline asm
	st.global.cs.v2.u64 [%rd244], {%rd235,%rd234};
	// end inline asm

$L__BB0_46:
	add.s32 	%r129, %r154, 64;
	setp.ge.u32 	%p31, %r129, %r33;
	@%p31 bra 	$L__BB0_48;

	// begin inline asm
	st.global.cs.v2.u64 [%rd243], {%rd233,%rd232};
	// end inline asm

$L__BB0_48:
	add.s32 	%r130, %r154, 96;
	setp.ge.u32 	%p32, %r130, %r33;
	@%p32 bra 	$L__BB0_50;

	// begin inline asm
	st.global.cs.v2.u64 [%rd242], {%rd231,%rd230};
	// end inline asm

$L__BB0_50:
	add.s32 	%r154, %r154, 128;
	setp.lt.u32 	%p33, %r154, %r33;
	@%p33 bra 	$L__BB0_37;
	bra.uni 	$L__BB0_51;

$L__BB0_19:
	shr.u32 	%r12, %r46, 2;
	mul.lo.s32 	%r13, %r12, %r47;
	and.b32  	%r149, %r44, 31;
	setp.ge.u32 	%p14, %r149, %r13;
	@%p14 bra 	$L__BB0_51;


$L__BB0_21:
	setp.ge.u32 	%p15, %r149, %r13;
	@%p15 bra 	$L__BB0_26;

	shr.u32 	%r139, %r46, 2;
	div.u32 	%r83, %r149, %r139;
	mul.lo.s32 	%r84, %r83, %r139;
	sub.s32 	%r85, %r149, %r84;
	shl.b32 	%r86, %r85, 2;
	cvt.u64.u32 	%rd118, %r83;
	mul.lo.s64 	%rd119, %rd7, %rd118;
	add.s64 	%rd120, %rd119, %rd6;
	cvt.u64.u32 	%rd121, %r86;
	add.s64 	%rd245, %rd120, %rd121;
	mul.lo.s64 	%rd122, %rd8, %rd118;
	add.s64 	%rd123, %rd122, %rd5;
	add.s64 	%rd117, %rd123, %rd121;
	// begin inline asm
	ld.global.cs.u32 %r153, [%rd117];
	// end inline asm
	add.s32 	%r21, %r149, 32;
	setp.ge.u32 	%p16, %r21, %r13;
	@%p16 bra 	$L__BB0_26;

	shr.u32 	%r140, %r46, 2;
	div.u32 	%r88, %r21, %r140;
	mul.lo.s32 	%r89, %r88, %r140;
	sub.s32 	%r90, %r21, %r89;
	shl.b32 	%r91, %r90, 2;
	cvt.u64.u32 	%rd125, %r88;
	mul.lo.s64 	%rd126, %rd7, %rd125;
	add.s64 	%rd127, %rd126, %rd6;
	cvt.u64.u32 	%rd128, %r91;
	add.s64 	%rd244, %rd127, %rd128;
	mul.lo.s64 	%rd129, %rd8, %rd125;
	add.s64 	%rd130, %rd129, %rd5;
	add.s64 	%rd124, %rd130, %rd128;
	// begin inline asm
	ld.global.cs.u32 %r152, [%rd124];
	// end inline asm
	add.s32 	%r23, %r149, 64;
	setp.ge.u32 	%p17, %r23, %r13;
	@%p17 bra 	$L__BB0_26;

	shr.u32 	%r141, %r46, 2;
	div.u32 	%r93, %r23, %r141;
	mul.lo.s32 	%r94, %r93, %r141;
	sub.s32 	%r95, %r23, %r94;
	shl.b32 	%r96, %r95, 2;
	cvt.u64.u32 	%rd132, %r93;
	mul.lo.s64 	%rd133, %rd7, %rd132;
	add.s64 	%rd134, %rd133, %rd6;
	cvt.u64.u32 	%rd135, %r96;
	add.s64 	%rd243, %rd134, %rd135;
	mul.lo.s64 	%rd136, %rd8, %rd132;
	add.s64 	%rd137, %rd136, %rd5;
	add.s64 	%rd131, %rd137, %rd135;
	// begin inline asm
	ld.global.cs.u32 %r151, [%rd131];
	// end inline asm
	add.s32 	%r25, %r149, 96;
	setp.ge.u32 	%p18, %r25, %r13;
	@%p18 bra 	$L__BB0_26;

	shr.u32 	%r142, %r46, 2;
	div.u32 	%r98, %r25, %r142;
	mul.lo.s32 	%r99, %r98, %r142;
	sub.s32 	%r100, %r25, %r99;
	shl.b32 	%r101, %r100, 2;
	cvt.u64.u32 	%rd139, %r98;
	mul.lo.s64 	%rd140, %rd7, %rd139;
	add.s64 	%rd141, %rd140, %rd6;
	cvt.u64.u32 	%rd142, %r101;
	add.s64 	%rd242, %rd141, %rd142;
	mul.lo.s64 	%rd143, %rd8, %rd139;
	add.s64 	%rd144, %rd143, %rd5;
	add.s64 	%rd138, %rd144, %rd142;
	// begin inline asm
	ld.global.cs.u32 %r150, [%rd138];
	// end inline asm

$L__BB0_26:
	@%p15 bra 	$L__BB0_28;

	// begin inline asm
	st.global.cs.u32 [%rd245], %r153;
	// end inline asm

$L__BB0_28:
	add.s32 	%r103, %r149, 32;
	setp.ge.u32 	%p20, %r103, %r13;
	@%p20 bra 	$L__BB0_30;

	// begin inline asm
	st.global.cs.u32 [%rd244], %r152;
	// end inline asm

$L__BB0_30:
	add.s32 	%r105, %r149, 64;
	setp.ge.u32 	%p21, %r105, %r13;
	@%p21 bra 	$L__BB0_32;

	// begin inline asm
	st.global.cs.u32 [%rd243], %r151;
	// end inline asm

$L__BB0_32:
	add.s32 	%r107, %r149, 96;
	setp.ge.u32 	%p22, %r107, %r13;
	@%p22 bra 	$L__BB0_34;

	// begin inline asm
	st.global.cs.u32 [%rd242], %r150;
	// end inline asm

$L__BB0_34:
	add.s32 	%r149, %r149, 128;
	setp.lt.u32 	%p23, %r149, %r13;
	@%p23 bra 	$L__BB0_21;

$L__BB0_51:
	ld.param.u32 	%r134, [kvflow_copy_tiles_param_1];
	mov.u32 	%r131, %nctaid.x;
	shl.b32 	%r132, %r131, 5;
	and.b32  	%r133, %r132, 134217696;
	add.s32 	%r143, %r143, %r133;
	setp.lt.u32 	%p34, %r143, %r134;
	@%p34 bra 	$L__BB0_2;

$L__BB0_52:
	ret;

}
)ptx"
